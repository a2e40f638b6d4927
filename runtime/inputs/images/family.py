"""What a vision family's run half provides, and the arithmetic that the families share."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL.Image import Image

from aotpack.runtime.targets import Array


class PixelRange(NamedTuple):
    min_pixels: int | None
    max_pixels: int | None


class Layout(NamedTuple):
    """The size and the token count of an image after preprocessing."""

    size: tuple[int, int]  # its width and height, once resized
    pixels: int  # in all of its pieces
    tokens: int


class Piece(NamedTuple):
    """What the tower encodes at once: an image, a tile of one, or a frame or two of a video."""

    pixels: Array  # uint8 [height, width, 3], or several frames of that
    grid: tuple[int, int]  # its tokens, down and across
    time: int | None = None  # if it continues a run of frames, its position after the first's


class Family(Protocol):
    def __init__(self, settings: Mapping[str, Any]) -> None: ...

    def layout(self, size: tuple[int, int], pixels: PixelRange) -> Layout: ...

    def preprocess(self, image: Image, layout: Layout, token: str) -> tuple[list[Piece], str]:
        """The image's pieces, and the text that stands for it: `token` for each of their tokens."""

    def tower_inputs(self, piece: Piece) -> dict[str, Array]: ...


def patches(piece: Piece, settings: Mapping[str, Any], order: Array) -> Array:
    """The normalized patches of that order, as [patches, channel, y, x]."""
    size = settings["patch_size"]
    down, across = (side // size for side in piece.pixels.shape[:2])
    cells = piece.pixels[: down * size, : across * size].reshape(down, size, across, size, 3)
    chosen = cells[order // across, :, order % across].transpose(0, 3, 1, 2)
    tables = normalized_levels(settings)
    return np.stack([tables[channel][chosen[:, channel]] for channel in range(3)], axis=1)


def normalized_levels(settings: Mapping[str, Any]) -> Array:
    """The tower's input for each byte of each channel, as [3, 256]."""
    levels = (np.arange(256) * settings["rescale_factor"]).astype(np.float32)
    mean, std = (np.array(settings[name], np.float32)[:, None] for name in ("mean", "std"))
    tables: Array = (levels - mean) / std
    return tables


def in_squares(down: int, across: int, side: int) -> Array:
    """A grid's cells, numbered by rows, in the order that takes one square after another."""
    rows, columns = np.divmod(np.arange(down * across), across)
    return np.argsort(rows // side * across + columns // side, kind="stable")
