"""Packs a vision family's recipes and settings into the tables of vision.h."""

import struct
from collections.abc import Iterable
from dataclasses import astuple, replace

import numpy as np

from aotpack.builder.source.vision.recipes import (
    CLIP_RECIPES,
    COUNT_IN_WORDS,
    PICTURE_RECIPES,
    Recipe,
    Settings,
)
from aotpack.runtime.inputs.images.family import normalized_levels
from aotpack.runtime.package.manifest import Manifest, VideoSpec, VisionSpec
from aotpack.runtime.params.video import MAX_SAMPLED_FRAMES

_TOWER_INPUTS = (
    *("patches", "position_ids", "positions", "positions_across_first", "rows", "columns"),
    *("tap_ids", "tap_shares", "cu_seqlens", "cu_window_seqlens", "token_order"),
)
_UNKNOWN = 2**32 - 1  # the library then refuses pictures, and still takes text


def _no_recipe(_: Settings) -> Recipe:
    return Recipe(_UNKNOWN)


def vision_tables(manifest: Manifest) -> dict[str, bytes]:
    if not (vision := manifest["model"].get("vision")):
        return {}
    settings = vision["settings"]
    picture = PICTURE_RECIPES.get(vision["family"], _no_recipe)(settings)
    sections = _tower(manifest, vision, picture) | _kind("picture", vision, settings, picture)
    if video := vision.get("video"):
        chosen = {name: value for name, value in video["options"].items() if value}
        clip_settings = settings | video["settings"] | chosen
        clip = CLIP_RECIPES.get(video["family"], _no_recipe)(clip_settings)
        sections |= _kind("clip", video, clip_settings, clip)
        if COUNT_IN_WORDS.encode() in sections["clip.forms"]:
            sections["number_words"] = _number_words()
    return sections


def _tower(manifest: Manifest, vision: VisionSpec, recipe: Recipe) -> dict[str, bytes]:
    settings, program = vision["settings"], manifest["programs"]["vision"]
    names = [tensor["name"] for tensor in program["inputs"]]
    if recipe.is_channels_last:
        names[names.index("positions")] = "positions_across_first"
    record = (
        manifest["target_settings"]["programs"].index("vision"),
        settings["patch_size"],
        settings["merge_size"],
        settings.get("frames", 1),
        recipe.is_channels_last,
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
    name: str, spec: VisionSpec | VideoSpec, settings: Settings, recipe: Recipe
) -> dict[str, bytes]:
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
        recipe.most_tiles_across,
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
