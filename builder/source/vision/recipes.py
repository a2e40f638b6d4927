"""Each vision family's preprocessing as data, for a runtime that has no code for any family."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from aotpack.runtime.inputs.images.families.gemma4 import TOKEN_BUDGETS
from aotpack.runtime.inputs.images.families.idefics3 import MARK, MAX_TILES_ACROSS
from aotpack.runtime.inputs.images.video.qwen_vl import END, START
from aotpack.runtime.inputs.images.video.smolvlm import OPENING

Settings = Mapping[str, Any]

# These numbers, and the order of the fields of Forms, are those of the C library's vision.h.
Sizing = IntEnum(
    "Sizing", "FIT_AREA FIT_CLIP_AREA FIT_TILES FIT_SQUARE FILL_BUDGET FIT_EDGE", start=0
)
# Characters that stand for a value in a form.
TOKENS, ROW, COLUMN, SECONDS, MINUTES_SECONDS, DURATION, COUNT_IN_WORDS = map(chr, range(1, 8))


@dataclass(frozen=True, kw_only=True)
class Forms:
    """The parts of the text that stands for a picture or a clip."""

    token: str = ""  # by default, the placeholder
    row_break: str = ""
    opening: str = ""
    each_tile: str = ""
    after_tile_row: str = ""
    after_tiles: str = ""
    each_whole: str = TOKENS
    closing: str = ""


class Recipe(NamedTuple):
    sizing: int
    forms: Forms = Forms()
    splits: bool = False
    is_one_run: bool = False
    token_budgets: Sequence[int] = ()
    is_channels_last: bool = False  # in a patch; its position is then (x, y), too
    most_tiles_across: int = MAX_TILES_ACROSS  # where it splits


def _idefics3(settings: Settings) -> Recipe:
    forms = Forms(
        each_tile=f"{MARK}<row_{ROW}_col_{COLUMN}>{TOKENS}",
        after_tile_row="\n",
        after_tiles="\n",
        each_whole=f"{MARK}<global-img>{TOKENS}{MARK}",
    )
    return Recipe(Sizing.FIT_TILES, forms, splits=settings["splits"])


def _smolvlm_clip(settings: Settings) -> Recipe:
    forms = Forms(
        opening=OPENING.format(count=COUNT_IN_WORDS, length=DURATION),
        each_whole=f"\nFrame from {MINUTES_SECONDS}:{_idefics3(settings).forms.each_whole}",
        closing="\n\n",
    )
    return Recipe(Sizing.FIT_TILES, forms)


def _framed(settings: Settings) -> Forms:
    return Forms(**{name: settings.get(name, "") for name in ("token", "opening", "closing")})


PICTURE_RECIPES: dict[str, Callable[[Settings], Recipe]] = {
    "qwen_vl": lambda _: Recipe(Sizing.FIT_AREA),
    "idefics3": _idefics3,
    "fixed_size": lambda settings: Recipe(Sizing.FIT_SQUARE, _framed(settings)),
    "gemma4": lambda settings: Recipe(
        Sizing.FILL_BUDGET, _framed(settings), token_budgets=TOKEN_BUDGETS, is_channels_last=True
    ),
    "pixtral": lambda settings: Recipe(
        Sizing.FIT_EDGE,
        Forms(row_break=settings["image_break_token"], closing=settings["image_end_token"]),
    ),
}
CLIP_RECIPES: dict[str, Callable[[Settings], Recipe]] = {
    "qwen2_vl": lambda _: Recipe(
        Sizing.FIT_AREA, Forms(opening=START, closing=END), is_one_run=True
    ),
    "qwen3_vl": lambda _: Recipe(
        Sizing.FIT_CLIP_AREA, Forms(each_whole=f"<{SECONDS} seconds>{START}{TOKENS}{END}")
    ),
    "smolvlm": _smolvlm_clip,
}
