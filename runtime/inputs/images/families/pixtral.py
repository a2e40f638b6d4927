"""Mistral 3 keeps an image's shape, and ends each row of its tokens with a mark."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL.Image import Image

from aotpack.runtime.engine.input_batch import column
from aotpack.runtime.inputs.images.family import Layout, Piece, PixelRange, in_squares, patches
from aotpack.runtime.targets import Array


class Pixtral:
    """A piece's grid has one more column than its pixels fill, for the marks."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._cell: int = settings["patch_size"] * settings["merge_size"]

    def layout(self, size: tuple[int, int], pixels: PixelRange) -> Layout:
        if pixels.min_pixels and self._area(size, max(size)) < pixels.min_pixels:
            scale = math.sqrt(pixels.min_pixels / math.prod(size))
            size = math.ceil(size[0] * scale), math.ceil(size[1] * scale)
        across, down = self._grid(size, self.longest_edge(size, pixels))
        resized = across * self._cell, down * self._cell
        return Layout(resized, math.prod(resized), down * (across + 1))

    def longest_edge(self, size: tuple[int, int], pixels: PixelRange) -> int:
        """The processor's own, lowered by whole cells until the area is within `max_pixels`."""
        edge: int = self._settings["longest_edge"]
        while edge > self._cell and self._area(size, edge) > (pixels.max_pixels or math.inf):
            edge = (edge - 1) // self._cell * self._cell
        return edge

    def preprocess(self, image: Image, layout: Layout, token: str) -> tuple[list[Piece], str]:
        settings, (across, down) = self._settings, (side // self._cell for side in layout.size)
        resized = np.asarray(image.resize(layout.size, settings["resample"]))
        text = settings["image_break_token"].join([token * across] * down)
        return [Piece(resized, (down, across + 1))], text + settings["image_end_token"]

    def tower_inputs(self, piece: Piece) -> dict[str, Array]:
        down, across = (side // self._settings["patch_size"] for side in piece.pixels.shape[:2])
        order = in_squares(down, across, self._settings["merge_size"])
        return {
            "patches": patches(piece, self._settings, order).reshape(len(order), -1),
            "positions": np.stack(np.divmod(order, across), axis=1).astype(np.int32),
            "cu_seqlens": column([0, len(order)]),
        }

    def _grid(self, size: tuple[int, int], edge: int) -> tuple[int, int]:
        """Cells across and down. A side that would shrink to nothing keeps one."""
        shrink = max(1, max(size) / edge)
        across, down = (max(1, math.ceil(math.floor(side / shrink) / self._cell)) for side in size)
        return across, down

    def _area(self, size: tuple[int, int], edge: int) -> int:
        return math.prod(self._grid(size, edge)) * self._cell**2
