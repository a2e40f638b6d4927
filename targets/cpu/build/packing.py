"""Lays weights out in the order that the kernels read them. native/formats holds the readers."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from aotpack.builder.progress import Progress
from aotpack.builder.quantization.formats import GROUP, Encoded, in_groups, row_chunks
from aotpack.builder.weights import Matrix, Weight

PANEL = 32
ALIGNMENT = 64
_QUAD = 4
_ZERO_POINT = 128
_LOWEST_EXPONENT = 100  # of an int4 scale, with its bias
_INPUT_GROUP_BYTES = 136


@dataclass(frozen=True)
class PackedFormat:
    symbol: str
    panel_bytes: Callable[[int], int]  # for a number of inputs
    pack: Callable[[Encoded], Tensor]  # whole panels' rows
    scratch_row_bytes: Callable[[int], int] = lambda inputs: 0


def _groups(inputs: int) -> int:
    return -(-inputs // GROUP)


def _pack_floats(rows: Encoded) -> Tensor:
    return rows.values.view(-1, PANEL, rows.values.shape[1]).mT


def _pack_int8(rows: Encoded) -> Tensor:
    assert rows.scales is not None
    return _pack_groups(rows.scales, in_groups(rows.values).view(torch.uint8) ^ _ZERO_POINT)


def _pack_int4(rows: Encoded) -> Tensor:
    assert rows.scales is not None and rows.zero_points is not None
    exponents = (rows.scales.view(torch.int16) - (_LOWEST_EXPONENT << 7)).clamp_min(0)
    low, high = in_groups(rows.values).view(torch.uint8).unflatten(2, (-1, 2, _QUAD)).unbind(3)
    return _pack_groups(exponents << 4 | rows.zero_points, (low | high << 4).flatten(2))


def _pack_groups(headers: Tensor, levels: Tensor) -> Tensor:
    """`headers` is [outputs, groups] of 16 bits, and `levels` [outputs, groups, bytes]."""
    quads = levels.view(torch.int32).unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1).flatten(2)
    return torch.cat([_as_bytes(headers.unflatten(0, (-1, PANEL)).mT), _as_bytes(quads)], dim=-1)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8).view(*tensor.shape[:-1], -1)


FORMATS = {
    "f32": PackedFormat("FORMAT_F32", lambda inputs: inputs * PANEL * 4, _pack_floats),
    "bf16": PackedFormat("FORMAT_BF16", lambda inputs: inputs * PANEL * 2, _pack_floats),
    "int8": PackedFormat(
        "FORMAT_INT8",
        lambda inputs: _groups(inputs) * PANEL * (2 + GROUP),
        _pack_int8,
        scratch_row_bytes=lambda inputs: _groups(inputs) * _INPUT_GROUP_BYTES,
    ),
    "int4": PackedFormat(
        "FORMAT_INT4",
        lambda inputs: _groups(inputs) * PANEL * (2 + GROUP // 2),
        _pack_int4,
        scratch_row_bytes=lambda inputs: _groups(inputs) * _INPUT_GROUP_BYTES,
    ),
}


def scratch_row_bytes(matrix: Matrix) -> int:
    return FORMATS[matrix.format].scratch_row_bytes(matrix.shape[1])


def panel_order(outputs: int, gated: bool, stacked: int = 1) -> Tensor:
    """The row of the matrix behind each column of the panels, or -1 for padding.

    A gated panel holds some gates and then the values that they multiply.
    """
    halves = torch.arange(outputs).view(stacked, 2 if gated else 1, -1)
    run = PANEL // halves.shape[1]
    padded = functional.pad(halves, (0, -halves.shape[2] % run), value=-1)
    return padded.view(*padded.shape[:2], -1, run).transpose(1, 2).flatten()


def _take(tensor: Tensor, order: Tensor) -> Tensor:
    rows = tensor[order]
    rows[order < 0] = 0
    return rows


class WeightFile:
    """Gives each weight its offset as code is generated, and reads none until it is written."""

    def __init__(self) -> None:
        self.size = 0
        self.index: list[dict[str, Any]] = []
        self._offsets: dict[Hashable, int] = {}
        self._contents: list[tuple[int, Callable[[], Iterator[Tensor]]]] = []

    def floats(self, weight: Weight) -> int:
        def content() -> Iterator[Tensor]:
            yield weight.values()

        return self._place(weight, "floats", math.prod(weight.shape) * 4, content)

    def bias(self, weight: Weight, gated: bool) -> int:
        order = panel_order(weight.shape[0], gated)

        def content() -> Iterator[Tensor]:
            yield _take(weight.values(), order)

        return self._place(weight, "gated bias" if gated else "bias", len(order) * 4, content)

    def panels(self, matrix: Matrix, gated: bool, stacked: int) -> int:
        outputs, inputs = matrix.shape
        order, packed = panel_order(outputs, gated, stacked), FORMATS[matrix.format]

        def content() -> Iterator[Tensor]:
            fields = [field for field in matrix.encoded() if field is not None]
            for rows in row_chunks(len(order), inputs, PANEL):
                yield packed.pack(Encoded(*(_take(field, order[rows]) for field in fields)))

        size = len(order) // PANEL * packed.panel_bytes(inputs)
        return self._place(matrix, "gated panels" if gated else "panels", size, content)

    def chunks(self, progress: Progress) -> Iterator[bytes | memoryview]:
        for size, content in self._contents:
            for tensor in content():
                yield _as_bytes(tensor.reshape(-1)).numpy().data
            yield bytes(-size % ALIGNMENT)
            progress.advance(size + -size % ALIGNMENT)

    def _place(
        self,
        weight: Weight | Matrix,
        layout: str,
        size: int,
        content: Callable[[], Iterator[Tensor]],
    ) -> int:
        if (weight, layout) not in self._offsets:
            self._offsets[weight, layout] = self.size
            self.index.append({"weight": weight.name, "layout": layout, "offset": self.size})
            self._contents.append((size, content))
            self.size += size + -size % ALIGNMENT
        return self._offsets[weight, layout]
