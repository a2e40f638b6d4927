"""One file of a request, on its way from its source to the pieces that the tower takes."""

import hashlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from aotpack.runtime.errors import EngineError, RequestError
from aotpack.runtime.inputs.images.errors import MediaError
from aotpack.runtime.inputs.images.family import Layout, Piece
from aotpack.runtime.inputs.messages import MediaSource
from aotpack.runtime.targets import Array

# Pillow's filter weights and row pointers, for each pixel along a side. Large for a thin image.
_SIDE_BYTES = 80
# For each resized pixel: Pillow's copies at four bytes, and numpy's at three.
_RESIZED_BYTES = 16
ALLOCATOR_SLACK = 1.05

T = TypeVar("T")
LayoutOfSize = Callable[[tuple[int, int]], Layout]


class Media(ABC):
    """`read` takes only the file and its headers, so that its memory can be budgeted first."""

    token_id: int  # of each position that a piece fills

    def __init__(self, source: MediaSource) -> None:
        self.source = source
        self.count = 1  # towards the limit on a request's images or videos
        self.least_tokens = 0
        self.file_bytes = 0  # until it is preprocessed
        self.working_bytes = 0  # while it is
        self.piece_bytes = 0  # from then on

        self.pieces: list[Piece] = []
        self.digests: list[bytes] = []  # of each piece
        self.replacement = ""  # the text that replaces the placeholder
        self._steps: Iterator[None] = iter(())

    def read(self) -> None:
        self._steps = self._naming_errors(self._read)

    def preprocess_more(self) -> bool:
        """Does one page or frame. Returns whether there may be more."""
        return self._naming_errors(lambda: next(self._steps, False) is None)

    def close(self) -> None:
        """Frees its memory now, even if it is still referenced."""
        self._steps, self.pieces = iter(()), []

    @abstractmethod
    def tower_inputs(self, index: int) -> dict[str, Array]: ...

    @abstractmethod
    def _read(self) -> Iterator[None]:
        """Sets the counts. Returns the steps of preprocessing, which alone hold the file."""

    def _add(self, pieces: list[Piece], text: str) -> None:
        self.pieces += pieces
        self.digests += map(_digest, pieces)
        self.replacement += text

    def _naming_errors(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except MediaError as error:
            reason = str(error)
        except MemoryError:
            reason = None
        value, where = self.source.value, self.source.where
        name = f"{self.source.kind} {value if isinstance(value, os.PathLike) else where}"
        # Raised out here, they have no context, whose frames would keep the pixels alive.
        if reason is None:
            raise EngineError(f"there is not enough memory to decode the {name}")
        raise RequestError(f"cannot use the {name}: {reason}", where)


def resizing_memory(size: tuple[int, int], resized: tuple[int, int], pixels: int = 0) -> int:
    """`pixels` is of the pieces that are then cut, where they have more than the resized image."""
    half_resized = max(size[0] * resized[1], resized[0] * size[1])
    copies = 4 * (math.prod(size) + half_resized)
    return copies + _RESIZED_BYTES * max(pixels, math.prod(resized)) + _SIDE_BYTES * sum(size)


def _digest(piece: Piece) -> bytes:
    """With its time, since the decoder's cached keys depend on that too."""
    digest = hashlib.sha256(repr((piece.pixels.shape, piece.time)).encode())
    digest.update(np.ascontiguousarray(piece.pixels).data)
    return digest.digest()
