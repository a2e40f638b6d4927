"""SmolVLM cuts an image into square tiles, and adds one that shows the whole."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL.Image import Image

from aotpack.runtime.engine.input_batch import column
from aotpack.runtime.inputs.images.family import Layout, Piece, PixelRange, in_squares, patches
from aotpack.runtime.targets import Array

MARK = "<fake_token_around_image>"
MAX_TILES_ACROSS = 6  # the vocabulary names no more rows or columns


class Idefics3:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._tile: int = settings["tile_size"]
        self._patches_across = self._tile // settings["patch_size"]
        self.tokens_across: int = self._patches_across // settings["merge_size"]

    def layout(self, size: tuple[int, int], pixels: PixelRange) -> Layout:
        fitted = fit(size, self._longest_edge(size, pixels))
        tiles = math.prod(self._tiles(fitted))
        pieces = tiles + 1 if tiles > 1 else 1
        return Layout(fitted, pieces * self._tile**2, pieces * self.tokens_across**2)

    def preprocess(self, image: Image, layout: Layout, token: str) -> tuple[list[Piece], str]:
        tile, resample, side = self._tile, self._settings["resample"], self.tokens_across
        across, down = self._tiles(layout.size)
        image = image.resize(layout.size, resample).resize((across * tile, down * tile), resample)

        tokens, pieces, text = token * side**2, [], ""
        if across * down > 1:
            grid = np.asarray(image).reshape(down, tile, across, tile, 3)
            for row in range(down):
                pieces += [Piece(grid[row, :, x], (side, side)) for x in range(across)]
                names = (f"<row_{row + 1}_col_{x + 1}>" for x in range(across))
                text += "".join(MARK + name + tokens for name in names) + "\n"
            text += "\n"
        pieces.append(Piece(np.asarray(image.resize((tile, tile), resample)), (side, side)))
        return pieces, text + self.whole_image_text(token)

    def whole_image_text(self, token: str) -> str:
        return f"{MARK}<global-img>{token * self.tokens_across**2}{MARK}"

    def tower_inputs(self, piece: Piece) -> dict[str, Array]:
        # In this order, the connector's pixel shuffle has nothing left to move.
        order = in_squares(self._patches_across, self._patches_across, self._settings["merge_size"])
        return {
            "patches": patches(piece, self._settings, order).reshape(len(order), -1),
            "position_ids": column(self._settings["position_ids"])[order],
            "cu_seqlens": column([0, len(order)]),
        }

    def _tiles(self, size: tuple[int, int]) -> tuple[int, int]:
        return _tile_counts(size, self._tile) if self._settings["splits"] else (1, 1)

    def _longest_edge(self, size: tuple[int, int], pixels: PixelRange) -> int:
        """The processor's own, moved by whole tiles until the area is in range."""
        edge: int = self._settings["longest_edge"]
        while math.prod(fit(size, edge)) < (pixels.min_pixels or 0):
            if edge + self._tile > MAX_TILES_ACROSS * self._tile:
                break
            edge += self._tile
        while edge > self._tile and math.prod(fit(size, edge)) > (pixels.max_pixels or math.inf):
            edge = max(self._tile, edge - self._tile)
        return edge


def _short_side(size: tuple[int, int], long_side: int) -> int:
    """In the processor's own order of arithmetic, since a last bit can add a row of tiles."""
    ratio = size[0] / size[1]
    return int(long_side / ratio if size[0] >= size[1] else long_side * ratio)


def fit(size: tuple[int, int], edge: int) -> tuple[int, int]:
    short = _short_side(size, edge)
    short = max(1, short + short % 2)
    return (edge, short) if size[0] >= size[1] else (short, edge)


def _tile_counts(size: tuple[int, int], tile: int) -> tuple[int, int]:
    long = math.ceil(max(size) / tile)
    short = max(1, math.ceil(_short_side(size, long * tile) / tile))
    return (long, short) if size[0] >= size[1] else (short, long)
