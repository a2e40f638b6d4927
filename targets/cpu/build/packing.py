"""Lays weights out in the order that the kernels read them. native/formats holds the readers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from aotpack.builder.lowering.weight_file import Read, Slot, WeightFile
from aotpack.builder.quantization.formats import GROUP, Encoded, in_groups, row_chunks
from aotpack.builder.weights import Matrix, Weight

PANEL = 32
ALIGNMENT = 64
_QUAD = 4
_ZERO_POINT = 128
_LOWEST_EXPONENT = 100  # of an int4 scale, with its bias
_SPAN, _INPUT_SPAN_BYTES, _INPUT_GROUP_BYTES = 4096, 4160, 88


@dataclass(frozen=True)
class PackedFormat:
    symbol: str
    panel_bytes: Callable[[int], int]  # for a number of inputs
    pack: Callable[[Encoded], Tensor]  # whole panels' rows
    scratch_row_bytes: Callable[[int], int] = lambda inputs: 0


def _groups(inputs: int) -> int:
    return -(-inputs // GROUP)


def _grouped_row_bytes(inputs: int) -> int:
    return _groups(inputs) * _INPUT_GROUP_BYTES


def _int8_row_bytes(inputs: int) -> int:
    """Some variants quantize by spans, and the others by groups."""
    return max(-(-inputs // _SPAN) * _INPUT_SPAN_BYTES, _grouped_row_bytes(inputs))


def _pack_floats(rows: Encoded) -> Tensor:
    return rows.values.view(-1, PANEL, rows.values.shape[1]).mT


def _pack_int8(rows: Encoded) -> Tensor:
    assert rows.scales is not None
    levels = in_groups(rows.values).view(torch.uint8) ^ _ZERO_POINT
    return _pack_groups(rows.scales, levels.flatten(1)[:, None])


def _pack_int4(rows: Encoded) -> Tensor:
    assert rows.scales is not None and rows.zero_points is not None
    exponents = (rows.scales.view(torch.int16) - (_LOWEST_EXPONENT << 7)).clamp_min(0)
    low, high = in_groups(rows.values).view(torch.uint8).unflatten(2, (-1, 2, _QUAD)).unbind(3)
    return _pack_groups(exponents << 4 | rows.zero_points, (low | high << 4).flatten(2))


def _pack_groups(headers: Tensor, levels: Tensor) -> Tensor:
    """`headers` is [outputs, groups] of scales, and `levels` [outputs, groups, bytes]."""
    quads = levels.view(torch.int32).unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1).flatten(2)
    return torch.cat([_as_bytes(headers.unflatten(0, (-1, PANEL)).mT), _as_bytes(quads)], dim=-1)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8).view(*tensor.shape[:-1], -1)


FORMATS = {
    "f32": PackedFormat("FORMAT_F32", lambda inputs: inputs * PANEL * 4, _pack_floats),
    "bf16": PackedFormat("FORMAT_BF16", lambda inputs: inputs * PANEL * 2, _pack_floats),
    "int8": PackedFormat(
        "FORMAT_INT8",
        lambda inputs: PANEL * (4 + _groups(inputs) * GROUP),
        _pack_int8,
        scratch_row_bytes=_int8_row_bytes,
    ),
    "int4": PackedFormat(
        "FORMAT_INT4",
        lambda inputs: _groups(inputs) * PANEL * (2 + GROUP // 2),
        _pack_int4,
        scratch_row_bytes=_grouped_row_bytes,
    ),
}


def scratch_row_bytes(weight_format: str, inputs: int) -> int:
    """Room for a row of quantized inputs. It is 0 for a format that multiplies floats."""
    return FORMATS[weight_format].scratch_row_bytes(inputs)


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


class PackedWeights(WeightFile):
    """Each method gives the offset of a weight in one layout."""

    def __init__(self) -> None:
        super().__init__(alignment=ALIGNMENT)
        self.layouts: dict[int, dict[str, Any]] = {}  # by offset
        self._indices: dict[tuple[int, ...], Weight] = {}
        self._rotated: dict[Matrix, Matrix] = {}

    def readable(self, matrix: Matrix) -> Matrix:
        """The kernels read int8 only rotated. A matrix that a plugin's op reads too is not, so it
        is rounded again."""
        if matrix.format != "int8" or matrix.rotated:
            return matrix
        rotated = Matrix((matrix.whole(),), "int8", rotated=True, quieting=matrix.quieting)
        return self._rotated.setdefault(matrix, rotated)

    def floats(self, weight: Weight) -> int:
        return self._add(
            weight, "floats", math.prod(weight.shape) * 4, lambda: [weight.values().flatten()]
        )

    def indices(self, numbers: Sequence[int]) -> int:
        key = tuple(numbers)  # so that equal lists are stored once
        if key not in self._indices:
            self._indices[key] = Weight.of("indices", torch.tensor(key, dtype=torch.int32))
        weight = self._indices[key]
        return self._add(weight, "int32", len(key) * 4, lambda: [weight.read()])

    def bias(self, weight: Weight, gated: bool, stacked: int = 1) -> int:
        order = panel_order(math.prod(weight.shape), gated, stacked)

        def read() -> list[Tensor]:
            return [_take(weight.values().flatten(), order)]

        return self._add(weight, "gated bias" if gated else "bias", len(order) * 4, read)

    def panels(self, matrix: Matrix, gated: bool, stacked: int) -> int:
        outputs, inputs = matrix.shape
        order, packed = panel_order(outputs, gated, stacked), FORMATS[matrix.format]

        def read() -> Iterator[Tensor]:
            fields = [field for field in matrix.encoded() if field is not None]
            for rows in row_chunks(len(order), inputs, PANEL):
                yield packed.pack(Encoded(*(_take(field, order[rows]) for field in fields)))

        size = len(order) // PANEL * packed.panel_bytes(inputs)
        return self._add(matrix, "gated panels" if gated else "panels", size, read)

    def _add(self, weight: Weight | Matrix, layout: str, size: int, read: Read) -> int:
        slots = [Slot(weight.name, torch.uint8, (size,))]
        (slot,) = self.add((weight, layout), slots, lambda: map(_as_bytes, read()))
        self.layouts[slot.offset] = {"weight": weight.name, "layout": layout, "offset": slot.offset}
        return slot.offset
