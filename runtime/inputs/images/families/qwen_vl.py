"""Qwen-VL keeps an image's shape, and encodes the whole of it at once."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL.Image import Image

from aotpack.runtime.engine.input_batch import column
from aotpack.runtime.inputs.images.errors import MediaError
from aotpack.runtime.inputs.images.family import Layout, Piece, PixelRange, in_squares, patches
from aotpack.runtime.targets import Array

MAX_ASPECT_RATIO = 200


class QwenVL:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._merge: int = settings["merge_size"]
        self.cell: int = settings["patch_size"] * self._merge

    def layout(self, size: tuple[int, int], pixels: PixelRange, frames: int = 1) -> Layout:
        """With `frames`, the range is for so many of them together."""
        (width, height), cell = size, self.cell
        if max(size) > MAX_ASPECT_RATIO * min(size):
            raise MediaError(
                f"it is {width}x{height}, and the model takes an aspect ratio of up "
                f"to {MAX_ASPECT_RATIO}"
            )
        down, across = _grid(height, width, cell, pixels, frames)
        return Layout((across * cell, down * cell), down * across * cell**2, down * across)

    def preprocess(self, image: Image, layout: Layout, token: str) -> tuple[list[Piece], str]:
        across, down = (side // self.cell for side in layout.size)
        resized = image.resize(layout.size, self._settings["resample"])
        return [Piece(np.asarray(resized), (down, across))], token * layout.tokens

    def tower_inputs(self, piece: Piece) -> dict[str, Array]:
        down, across = (side * self._merge for side in piece.grid)
        order = in_squares(down, across, self._merge)
        inputs = {"cu_seqlens": column([0, len(order)])}
        if window := self._settings.get("window_tokens"):
            # The tower sees one window after another, and puts its result back in reading order.
            tokens = in_squares(*piece.grid, window)
            order = order.reshape(len(tokens), -1)[tokens].ravel()
            heights, widths = (np.bincount(np.arange(side) // window) for side in piece.grid)
            sizes = np.outer(heights, widths) * self._merge**2
            inputs["cu_window_seqlens"] = column([0, *sizes.cumsum()])
            inputs["token_order"] = column(np.argsort(tokens))
        rows, columns = np.divmod(order, across)
        inputs["positions"] = np.stack([rows, columns], axis=1).astype(np.int32)
        if side := self._settings.get("position_grid"):
            (y, y_shares), (x, x_shares) = _taps(rows, down, side), _taps(columns, across, side)
            inputs["tap_ids"] = (y[:, :, None] * side + x[:, None]).reshape(-1, 4)
            inputs["tap_shares"] = (y_shares[:, :, None] * x_shares[:, None]).reshape(-1, 4)
        stack = piece.pixels.reshape(-1, *piece.pixels.shape[-3:])
        frames = [patches(Piece(each, piece.grid), self._settings, order) for each in stack]
        # The tower takes frames in pairs, so a still picture or a video's odd frame is doubled.
        frames += frames[-1:] * (self._settings["frames"] - len(frames))
        inputs["patches"] = np.stack(frames, axis=2).reshape(len(order), -1)
        return inputs


def _grid(height: int, width: int, cell: int, pixels: PixelRange, frames: int) -> tuple[int, int]:
    """Cells down and across: the nearest count, unless its area is out of range."""
    down, across = round(height / cell), round(width / cell)
    least, most = pixels.min_pixels or 1, pixels.max_pixels or math.inf
    if frames * down * across * cell**2 > most:
        shrink = math.sqrt(frames * height * width / most)
        down, across = (max(1, math.floor(side / shrink / cell)) for side in (height, width))
    elif frames * down * across * cell**2 < least:
        grow = math.sqrt(least / (frames * height * width))
        down, across = (math.ceil(side * grow / cell) for side in (height, width))
    return down, across


def _taps(places: Array, count: int, side: int) -> tuple[Array, Array]:
    """Linear interpolation from `count` places onto `side`, with the ends aligned."""
    exact = places.astype(np.float32) * (side - 1) / max(count - 1, 1)
    below = np.floor(exact)
    ids = (below[:, None].astype(np.int32) + np.arange(2, dtype=np.int32)).clip(max=side - 1)
    return ids, np.stack([1 - (exact - below), exact - below], axis=1)
