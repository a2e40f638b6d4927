"""Gemma 3, and any other family that resizes each image to one square."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL.Image import Image

from aotpack.runtime.engine.input_batch import column
from aotpack.runtime.inputs.images.family import Layout, Piece, PixelRange, in_squares, patches
from aotpack.runtime.targets import Array


class FixedSize:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._patches_across: int = settings["size"] // settings["patch_size"]
        self._tokens_across: int = self._patches_across // settings["merge_size"]

    def layout(self, size: tuple[int, int], pixels: PixelRange) -> Layout:
        side = self._settings["size"]
        return Layout((side, side), side**2, self._tokens_across**2)

    def preprocess(self, image: Image, layout: Layout, token: str) -> tuple[list[Piece], str]:
        settings, grid = self._settings, (self._tokens_across, self._tokens_across)
        piece = Piece(np.asarray(image.resize(layout.size, settings["resample"])), grid)
        tokens = settings.get("token", token) * layout.tokens
        return [piece], settings.get("opening", "") + tokens + settings.get("closing", "")

    def tower_inputs(self, piece: Piece) -> dict[str, Array]:
        order = in_squares(self._patches_across, self._patches_across, self._settings["merge_size"])
        return {
            "patches": patches(piece, self._settings, order).reshape(len(order), -1),
            "position_ids": column(order),
            "cu_seqlens": column([0, len(order)]),
        }
