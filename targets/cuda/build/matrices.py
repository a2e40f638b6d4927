"""The lowerings of linear layers and embeddings, and how a matrix's levels are stored."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from aotpack.builder.graph import weight_of, width_of
from aotpack.builder.lowering.weight_file import Slot, in_whole_groups, nibbles, round_up
from aotpack.builder.quantization.formats import (
    FLOAT_FORMATS,
    FORMAT_BITS,
    GROUP,
    INT4_MIDDLE,
    INT4_TOP,
    per_input,
)
from aotpack.builder.weights import Matrix
from aotpack.targets.cuda.build.emitter import FUSED, Emitter, Value

_ZERO_LEVEL = 128  # ONNX Runtime's levels are unsigned
# ONNX Runtime's tensor-core kernels want a scale for each 32 inputs, no zero points, and whole
# tiles of outputs.
_BLOCK, _TILE = 32, 64


def linear(g: Emitter, node: Node, x: Node, weight: Node, bias: Node | None) -> Value:
    outputs, inputs = weight_of(weight).shape
    values, *scales = stored_matrix(g, weight_of(weight))
    if not scales:
        added = g.value(bias, values.dtype) if bias else None
        return g.op("Gemm", g.value(x, values.dtype), values, added, transB=1)
    rows, columns = round_up(outputs, _TILE), round_up(inputs, GROUP)
    product = g.op(
        "MatMulNBits",
        g.resized(g.value(x), inputs, columns),
        values,
        *scales,
        domain=FUSED,
        K=columns,
        N=rows,
        bits=FORMAT_BITS[weight_of(weight).format],
        block_size=block_size_of(weight_of(weight)),
    )
    product = g.resized(product, rows, outputs)
    return g.op("Add", product, g.value(bias)) if bias else product


def embedding(g: Emitter, node: Node, ids: Node, weight: Node) -> Value:
    rows, *scales = (g.rows(part, ids) for part in stored_matrix(g, weight_of(weight)))
    if not scales:
        return rows
    whole = round_up(width_of(node), GROUP)
    if len(scales) == 1:
        levels = g.op("Sub", g.cast(rows, torch.float32), g.constant(_ZERO_LEVEL, torch.float32))
    else:
        zero_points = g.columns(_unpacked(g, scales[1]), 0, whole // GROUP)
        levels = g.reshape(_unpacked(g, rows), 0, -1, GROUP)
        levels = g.op("Sub", levels, g.reshape(zero_points, 0, -1, 1))
    groups = g.op("Mul", g.cast(levels, g.dtype), g.reshape(scales[0], 0, -1, 1))
    return g.resized(g.reshape(groups, 0, whole), whole, width_of(node))


def _unpacked(g: Emitter, rows: Value) -> Value:
    """Each byte's low half and then its high one, as floats."""
    both, sixteen = g.reshape(g.cast(rows, torch.float32), 0, -1, 1), g.constant(16, torch.float32)
    high = g.op("Floor", g.op("Div", both, sixteen))
    low = g.op("Sub", both, g.op("Mul", high, sixteen))
    return g.reshape(g.op("Concat", low, high, axis=2), 0, -1)


def stored_matrix(g: Emitter, matrix: Matrix) -> list[Value]:
    """Floats, or else levels, scales and any zero points. A tied matrix is stored once."""
    if matrix.format in FLOAT_FORMATS:
        slot = Slot(matrix.name, FLOAT_FORMATS[matrix.format], matrix.shape)
        return g.stored(matrix, [slot], lambda: [matrix.encoded().values])
    rows, columns = round_up(matrix.shape[0], _TILE), round_up(matrix.shape[1], GROUP)
    block = block_size_of(matrix)
    blocks = (rows, columns // block)
    slots = [
        Slot(matrix.name, torch.uint8, (*blocks, block * FORMAT_BITS[matrix.format] // 8)),
        Slot(f"{matrix.name}.scales", g.dtype, blocks),
    ]
    if _has_zero_points(matrix):
        slots.append(level_slots(g, matrix, (rows,), blocks[1])[2])

    def read() -> Sequence[Tensor]:
        parts = _in_blocks(matrix)
        return [functional.pad(part, (0, 0, 0, rows - len(part))) for part in parts]

    return g.stored(matrix, slots, read)


def _has_zero_points(matrix: Matrix) -> bool:
    return matrix.format == "int4" and not matrix.centered


def block_size_of(matrix: Matrix) -> int:
    return GROUP if _has_zero_points(matrix) else _BLOCK


def _in_blocks(matrix: Matrix) -> list[Tensor]:
    encoded = matrix.encoded()
    if _has_zero_points(matrix):
        return as_bytes(*in_whole_groups(encoded))
    if not matrix.centered:
        levels, scales = as_bytes(*in_whole_groups(encoded))
        return [levels, scales.repeat_interleave(GROUP // _BLOCK, dim=1)]
    assert encoded.scales is not None and encoded.zero_points is not None
    levels, inputs = encoded.values, matrix.shape[1]
    is_mirrored = encoded.zero_points != INT4_MIDDLE
    levels = torch.where(per_input(is_mirrored, inputs, _BLOCK), INT4_TOP - levels, levels)
    levels = functional.pad(levels, (0, -inputs % GROUP), value=INT4_MIDDLE)
    scales = torch.where(is_mirrored, -encoded.scales, encoded.scales)
    missing = levels.shape[1] // _BLOCK - scales.shape[1]
    return [nibbles(levels), functional.pad(scales, (0, missing))]


def level_slots(g: Emitter, matrix: Matrix, leading: tuple[int, ...], groups: int) -> list[Slot]:
    row_bytes = groups * GROUP * FORMAT_BITS[matrix.format] // 8
    slots = [
        Slot(matrix.name, torch.uint8, (*leading, row_bytes)),
        Slot(f"{matrix.name}.scales", g.dtype, (*leading, groups)),
    ]
    if matrix.format == "int4":
        slots.append(Slot(f"{matrix.name}.zero_points", torch.uint8, (*leading, -(-groups // 2))))
    return slots


def as_bytes(levels: Tensor, scales: Tensor, zero_points: Tensor | None = None) -> list[Tensor]:
    if zero_points is None:
        return [levels.contiguous().view(torch.uint8) ^ _ZERO_LEVEL, scales]
    return [nibbles(levels), scales, nibbles(zero_points)]
