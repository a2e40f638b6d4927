"""Lays out a target's file of weights: row-major tensors, each at an aligned offset."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from aotpack.builder.progress import Progress
from aotpack.builder.quantization.formats import GROUP, Encoded

Read = Callable[[], Iterable[Tensor]]


class Slot(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def to_json(self) -> dict[str, Any]:
        dtype = str(self.dtype).removeprefix("torch.")
        return {"dtype": dtype, "shape": self.shape, "offset": self.offset}


class WeightFile:
    """Offsets are known at once. Weights are read only as `chunks` reaches them."""

    def __init__(self, start: int = 0, alignment: int = 64) -> None:
        """The first `start` bytes are zeros."""
        self.size = start
        self._start, self._alignment = start, alignment
        self._entries: dict[Hashable, tuple[list[Slot], Read]] = {}
        self._names: set[str] = set()

    def add(self, key: Hashable, slots: Sequence[Slot], read: Read) -> list[Slot]:
        """`read` gives each slot's tensor, whole or in pieces. A key is stored once. Names are made
        unique."""
        if key not in self._entries:
            self._entries[key] = ([self._place(slot) for slot in slots], read)
        return self._entries[key][0]

    def index(self) -> dict[str, Any]:
        return {slot.name: slot.to_json() for slots, _ in self._entries.values() for slot in slots}

    def chunks(self, progress: Progress) -> Iterator[bytes | memoryview]:
        yield bytes(self._start)
        for slots, read in self._entries.values():
            pieces = iter(read())
            for slot in slots:
                written = 0
                while written < slot.size:
                    flat = next(pieces).detach().to(slot.dtype).contiguous().view(-1)
                    written += flat.nbytes
                    yield flat.view(torch.uint8).numpy().data
                assert written == slot.size, slot.name
                yield bytes(-slot.size % self._alignment)
                progress.advance(round_up(slot.size, self._alignment))

    def _place(self, slot: Slot) -> Slot:
        name = f"{slot.name}.{self.size}" if slot.name in self._names else slot.name
        self._names.add(name)
        placed = slot._replace(name=name, offset=self.size)
        self.size += round_up(slot.size, self._alignment)
        return placed


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def in_whole_groups(encoded: Encoded) -> list[Tensor]:
    """Levels, with zero weights to fill each row's last group, scales, and any zero points."""
    levels, scales, zero_points = encoded
    assert scales is not None
    if missing := -levels.shape[1] % GROUP:
        levels = functional.pad(levels, (0, missing))
        if zero_points is not None:
            levels[:, -missing:] = zero_points[:, -1:]
    return [levels, scales] if zero_points is None else [levels, scales, zero_points]


def nibbles(numbers: Tensor) -> Tensor:
    """Two to a byte along the last axis, the first in the low half."""
    if numbers.shape[-1] % 2:
        numbers = functional.pad(numbers, (0, 1))
    unsigned = numbers.view(torch.uint8)
    return unsigned[..., 0::2] | unsigned[..., 1::2] << 4
