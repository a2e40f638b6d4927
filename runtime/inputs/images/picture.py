"""One image of a request, from its source to the pieces that the tower takes."""

import hashlib
import math
import os
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from PIL.Image import Image

from aotpack.runtime.errors import EngineError, RequestError
from aotpack.runtime.inputs.images.decode import decode, read_header
from aotpack.runtime.inputs.images.errors import ImageError
from aotpack.runtime.inputs.images.family import Family, Layout, Piece
from aotpack.runtime.inputs.images.sources import MediaPolicy
from aotpack.runtime.inputs.messages import ImageSource
from aotpack.runtime.targets import Array

# Pillow's filter weights and row pointers, for each pixel along a side. Large for a thin image.
_SIDE_BYTES = 80
# For each resized pixel: Pillow's copies at four bytes, and numpy's at three.
_RESIZED_BYTES = 16
_ALLOCATOR_SLACK = 1.05

T = TypeVar("T")
LayoutOfSize = Callable[[tuple[int, int]], Layout]


class Picture:
    """Its constructor reads only the file and its header, so its memory can be budgeted first."""

    def __init__(
        self, source: ImageSource, policy: MediaPolicy, family: Family, layout: LayoutOfSize
    ) -> None:
        value, self.where = source
        self._name = value if isinstance(value, os.PathLike) else self.where
        self._family, self._layout = family, layout
        self._data = value if isinstance(value, Image) else self._naming_errors(policy.read, value)
        self.pieces: list[Piece] = []
        self.digests: list[bytes] = []  # of each piece's pixels and their shape
        self.replacement = ""  # the text that replaces the placeholder

        size, decoding_bytes = self._naming_errors(read_header, self._data)
        # A PNG may state its orientation after its pixels, so both are allowed for.
        stored, turned = (self._naming_errors(self._layout, each) for each in (size, size[::-1]))
        resized = max(stored.pixels, turned.pixels, math.prod(stored.size))
        half_resized = max(size[0] * stored.size[1], stored.size[0] * size[1])
        resizing_bytes = 4 * (math.prod(size) + half_resized) + _RESIZED_BYTES * resized
        self.least_tokens = min(stored.tokens, turned.tokens)
        self.file_bytes = len(self._data) if isinstance(self._data, bytes) else 0
        self.piece_bytes = 3 * max(stored.pixels, turned.pixels)
        peak = int(max(decoding_bytes, resizing_bytes) * _ALLOCATOR_SLACK)
        # During preprocessing. A reader may copy the file, and so may we.
        self.working_bytes = peak + _SIDE_BYTES * sum(size) + 2 * self.file_bytes

    def preprocess(self, token: str) -> None:
        self._naming_errors(self._preprocess, token)

    def tower_inputs(self, index: int) -> dict[str, Array]:
        return self._family.tower_inputs(self.pieces[index])

    def close(self) -> None:
        """Frees its memory now, even if it is still referenced."""
        self._data, self.pieces = b"", []

    def _preprocess(self, token: str) -> None:
        image, self._data = decode(self._data), b""
        layout = self._layout(image.size)
        self.pieces, self.replacement = self._family.preprocess(image, layout, token)
        self.digests = [_digest(piece.pixels) for piece in self.pieces]

    def _naming_errors(self, work: Callable[..., T], argument: object) -> T:
        try:
            return work(argument)
        except ImageError as error:
            reason = str(error)
        except MemoryError:
            reason = None
        # Raised out here, they have no context, whose frames would keep the pixels alive.
        if reason is None:
            raise EngineError(f"there is not enough memory to decode the image {self._name}")
        raise RequestError(f"cannot use the image {self._name}: {reason}", self.where)


def _digest(pixels: Array) -> bytes:
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.digest()
