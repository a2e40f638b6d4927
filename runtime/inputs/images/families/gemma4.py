"""Gemma 4 keeps an image's shape, and scales it up or down to fill a budget of tokens."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL.Image import Image

from aotpack.runtime.engine.input_batch import column
from aotpack.runtime.inputs.images.family import Layout, Piece, PixelRange, in_squares, patches
from aotpack.runtime.targets import Array

TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # the processor takes no others


class Gemma4:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._merge: int = settings["merge_size"]
        self._cell: int = settings["patch_size"] * self._merge

    def layout(self, size: tuple[int, int], pixels: PixelRange) -> Layout:
        cell, budget = self._cell, token_budget(pixels, self._cell)
        scale = math.sqrt(budget * cell**2 / math.prod(size))
        across, down = (math.floor(scale * side / cell) for side in size)
        if not (across and down):  # a thin image keeps one line of cells
            length = min(max(size) // min(size), budget)
            across, down = (length, 1) if across else (1, length)
        return Layout((across * cell, down * cell), across * down * cell**2, across * down)

    def preprocess(self, image: Image, layout: Layout, token: str) -> tuple[list[Piece], str]:
        settings, (across, down) = self._settings, (side // self._cell for side in layout.size)
        piece = Piece(np.asarray(image.resize(layout.size, settings["resample"])), (down, across))
        return [piece], settings["opening"] + token * layout.tokens + settings["closing"]

    def tower_inputs(self, piece: Piece) -> dict[str, Array]:
        down, across = (side * self._merge for side in piece.grid)
        order = in_squares(down, across, self._merge)
        rows, columns = map(column, np.divmod(order, across))
        channels_last = patches(piece, self._settings, order).transpose(0, 2, 3, 1)
        return {
            "patches": channels_last.reshape(len(order), -1),
            "positions": np.hstack([columns, rows]),
            "columns": columns,
            "rows": rows,
            "cu_seqlens": column([0, len(order)]),
        }


def token_budget(pixels: PixelRange, cell: int) -> int:
    """The largest within `max_pixels`, or else the least."""
    most = pixels.max_pixels or math.inf
    return max((n for n in TOKEN_BUDGETS if n * cell**2 <= most), default=min(TOKEN_BUDGETS))
