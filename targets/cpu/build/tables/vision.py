"""Restates a vision family as the tables of vision.h, so that the C code knows none."""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from aotpack.runtime.inputs.images.families.gemma4 import TOKEN_BUDGETS
from aotpack.runtime.inputs.images.families.idefics3 import MARK, MAX_TILES_ACROSS
from aotpack.runtime.inputs.images.family import normalized_levels
from aotpack.runtime.inputs.images.video.qwen_vl import END, START
from aotpack.runtime.inputs.images.video.smolvlm import OPENING
from aotpack.runtime.package.manifest import Manifest, VideoSpec, VisionSpec
from aotpack.runtime.params.video import MAX_SAMPLED_FRAMES

Settings = Mapping[str, Any]

Sizing = IntEnum(
    "Sizing", "FIT_AREA FIT_CLIP_AREA FIT_TILES FIT_SQUARE FILL_BUDGET FIT_EDGE", start=0
)
TOKENS, ROW, COLUMN, SECONDS, MINUTES_SECONDS, DURATION, COUNT_IN_WORDS = map(chr, range(1, 8))
_TOWER_INPUTS = (
    *("patches", "position_ids", "positions", "positions_across_first", "rows", "columns"),
    *("tap_ids", "tap_shares", "cu_seqlens", "cu_window_seqlens", "token_order"),
)
_UNKNOWN = 2**32 - 1  # the library then refuses pictures, and still takes text


@dataclass(frozen=True, kw_only=True)
class Forms:
    """In the order of MediaForm, after the placeholder."""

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


_PICTURES: dict[str, Callable[[Settings], Recipe]] = {
    "qwen_vl": lambda _: Recipe(Sizing.FIT_AREA),
    "idefics3": _idefics3,
    "fixed_size": lambda settings: Recipe(Sizing.FIT_SQUARE, _framed(settings)),
    "gemma4": lambda settings: Recipe(
        Sizing.FILL_BUDGET, _framed(settings), token_budgets=TOKEN_BUDGETS
    ),
    "pixtral": lambda settings: Recipe(
        Sizing.FIT_EDGE,
        Forms(row_break=settings["image_break_token"], closing=settings["image_end_token"]),
    ),
}
_CLIPS: dict[str, Callable[[Settings], Recipe]] = {
    "qwen2_vl": lambda _: Recipe(
        Sizing.FIT_AREA, Forms(opening=START, closing=END), is_one_run=True
    ),
    "qwen3_vl": lambda _: Recipe(
        Sizing.FIT_CLIP_AREA, Forms(each_whole=f"<{SECONDS} seconds>{START}{TOKENS}{END}")
    ),
    "smolvlm": _smolvlm_clip,
}


def vision_tables(manifest: Manifest) -> dict[str, bytes]:
    if not (vision := manifest["model"].get("vision")):
        return {}
    settings = vision["settings"]
    sections = _tower(manifest, vision) | _kind("picture", vision, settings, _PICTURES)
    if video := vision.get("video"):
        chosen = {name: value for name, value in video["options"].items() if value}
        sections |= _kind("clip", video, settings | video["settings"] | chosen, _CLIPS)
        if COUNT_IN_WORDS.encode() in sections["clip.forms"]:
            sections["number_words"] = _number_words()
    return sections


def _tower(manifest: Manifest, vision: VisionSpec) -> dict[str, bytes]:
    settings, program = vision["settings"], manifest["programs"]["vision"]
    names = [tensor["name"] for tensor in program["inputs"]]
    is_channels_last = vision["family"] == "gemma4"
    if is_channels_last:  # its positions are (x, y), too
        names[names.index("positions")] = "positions_across_first"
    record = (
        manifest["target_settings"]["programs"].index("vision"),
        settings["patch_size"],
        settings["merge_size"],
        settings.get("frames", 1),
        is_channels_last,
        settings.get("window_tokens", 0),
        settings.get("position_grid", 0),
        "two_way_tokens" in vision,
    )
    in_order = range((settings.get("size", 0) // settings["patch_size"]) ** 2)
    return {
        "tower": _integers(record),
        "tower.inputs": _integers(
            [_TOWER_INPUTS.index(name) if name in _TOWER_INPUTS else _UNKNOWN for name in names]
        ),
        "tower.outputs": _integers([tensor["width"] for tensor in program["outputs"]]),
        "tower.patch_ids": _integers(settings.get("position_ids", in_order)),
    }


def _kind(
    name: str,
    spec: VisionSpec | VideoSpec,
    settings: Settings,
    recipes: Mapping[str, Callable[[Settings], Recipe]],
) -> dict[str, bytes]:
    family = spec["family"]
    recipe = recipes[family](settings) if family in recipes else Recipe(_UNKNOWN)
    record = (
        recipe.sizing,
        settings["resample"],
        spec["token_id"],
        spec["min_pixels"],
        spec["max_pixels"],
        settings.get("min_video_pixels"),
        settings.get("max_video_pixels"),
        settings.get("longest_edge"),
        settings.get("tile_size", settings.get("size")),
        recipe.splits,
        MAX_TILES_ACROSS,
        recipe.is_one_run,
    )
    ticks = struct.pack("<f", settings.get("tokens_per_second") or 0)
    token = recipe.forms.token or str(spec.get("token", spec["placeholder"]))
    forms = (spec["placeholder"], *astuple(replace(recipe.forms, token=token)))
    budgets = {"token_budgets": _integers(recipe.token_budgets)} if recipe.token_budgets else {}
    return budgets | {
        name: _integers(record) + ticks + normalized_levels(settings).astype("<f4").tobytes(),
        f"{name}.forms": _strings(forms),
    }


def _number_words() -> bytes:
    from num2words import num2words  # it is slow to import, and one family needs it

    return _strings([num2words(count) for count in range(1, MAX_SAMPLED_FRAMES + 1)])


def _integers(values: Iterable[int | None]) -> bytes:
    """None is 0, and a bound too large for 32 bits is as good as the largest."""
    return np.array([min(value or 0, _UNKNOWN) for value in values], "<u4").tobytes()


def _strings(texts: Iterable[str]) -> bytes:
    return b"".join(text.encode() + b"\0" for text in texts)
