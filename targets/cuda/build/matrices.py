"""The lowerings of the ops that read a weight matrix."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from aotpack.builder.errors import UnsupportedModelError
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
_GATINGS = {"silu": "swiglu", "gelu_tanh": "geglu"}
_UNCHOSEN = -1e4  # a logit whose softmax is zero


def linear(g: Emitter, node: Node, x: Node, weight: Node, bias: Node | None) -> Value:
    outputs, inputs = weight_of(weight).shape
    values, *scales = _parts(g, weight_of(weight))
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
        block_size=_block_size(weight_of(weight)),
    )
    product = g.resized(product, rows, outputs)
    return g.op("Add", product, g.value(bias)) if bias else product


def embedding(g: Emitter, node: Node, ids: Node, weight: Node) -> Value:
    rows, *scales = (g.rows(part, ids) for part in _parts(g, weight_of(weight)))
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


def _parts(g: Emitter, matrix: Matrix) -> list[Value]:
    """Floats, or else levels, scales and any zero points. A tied matrix is stored once."""
    if matrix.format in FLOAT_FORMATS:
        slot = Slot(matrix.name, FLOAT_FORMATS[matrix.format], matrix.shape)
        return g.stored(matrix, [slot], lambda: [matrix.encoded().values])
    rows, columns = round_up(matrix.shape[0], _TILE), round_up(matrix.shape[1], GROUP)
    block = _block_size(matrix)
    blocks = (rows, columns // block)
    slots = [
        Slot(matrix.name, torch.uint8, (*blocks, block * FORMAT_BITS[matrix.format] // 8)),
        Slot(f"{matrix.name}.scales", g.dtype, blocks),
    ]
    if _has_zero_points(matrix):
        slots.append(_level_slots(g, matrix, (rows,), blocks[1])[2])

    def read() -> Sequence[Tensor]:
        parts = _in_blocks(matrix)
        return [functional.pad(part, (0, 0, 0, rows - len(part))) for part in parts]

    return g.stored(matrix, slots, read)


def _has_zero_points(matrix: Matrix) -> bool:
    return matrix.format == "int4" and not matrix.centered


def _block_size(matrix: Matrix) -> int:
    return GROUP if _has_zero_points(matrix) else _BLOCK


def _in_blocks(matrix: Matrix) -> list[Tensor]:
    encoded = matrix.encoded()
    if _has_zero_points(matrix):
        return _as_bytes(*in_whole_groups(encoded))
    if not matrix.centered:
        levels, scales = _as_bytes(*in_whole_groups(encoded))
        return [levels, scales.repeat_interleave(GROUP // _BLOCK, dim=1)]
    assert encoded.scales is not None and encoded.zero_points is not None
    levels, inputs = encoded.values, matrix.shape[1]
    is_mirrored = encoded.zero_points != INT4_MIDDLE
    levels = torch.where(per_input(is_mirrored, inputs, _BLOCK), INT4_TOP - levels, levels)
    levels = functional.pad(levels, (0, -inputs % GROUP), value=INT4_MIDDLE)
    scales = torch.where(is_mirrored, -encoded.scales, encoded.scales)
    missing = levels.shape[1] // _BLOCK - scales.shape[1]
    return [nibbles(levels), functional.pad(scales, (0, missing))]


def _level_slots(g: Emitter, matrix: Matrix, leading: tuple[int, ...], groups: int) -> list[Slot]:
    row_bytes = groups * GROUP * FORMAT_BITS[matrix.format] // 8
    slots = [
        Slot(matrix.name, torch.uint8, (*leading, row_bytes)),
        Slot(f"{matrix.name}.scales", g.dtype, (*leading, groups)),
    ]
    if matrix.format == "int4":
        slots.append(Slot(f"{matrix.name}.zero_points", torch.uint8, (*leading, -(-groups // 2))))
    return slots


def _as_bytes(levels: Tensor, scales: Tensor, zero_points: Tensor | None = None) -> list[Tensor]:
    if zero_points is None:
        return [levels.contiguous().view(torch.uint8) ^ _ZERO_LEVEL, scales]
    return [nibbles(levels), scales, nibbles(zero_points)]


def fused_moe(g: Emitter, node: Node, x: Node, gate_up: Node, down: Node, **op: Any) -> Value:
    router_logits, top_k, kind = op["router_logits"], op["top_k"], op["kind"]
    if kind not in _GATINGS:
        raise UnsupportedModelError(
            f"the cuda target takes experts gated by {' or '.join(_GATINGS)}, not by {kind}"
        )
    experts, width = width_of(router_logits), width_of(node)
    inner = weight_of(down).shape[1]
    formats = {weight_of(gate_up).format, weight_of(down).format}
    is_quantized = formats in ({"int8"}, {"int4"})
    first = _experts(g, weight_of(gate_up), (experts, 2, inner, width), is_quantized)
    second = _experts(g, weight_of(down), (experts, 1, width, inner), is_quantized)
    logits = g.value(router_logits, torch.float32)
    bits = FORMAT_BITS[weight_of(down).format]
    quantization = {"expert_weight_bits": bits, "block_size": GROUP, "weights_prepacked": 0}
    mixed = g.op(
        "QMoE" if is_quantized else "MoE",
        g.resized(g.value(x), width, round_up(width, GROUP)),
        g.cast(_only_chosen(g, logits, top_k), g.dtype),
        *(*first[:2], None, *second[:2]),
        *[None] * 4,  # the second bias, and a third matrix
        *(*first[2:], *second[2:]),
        domain=FUSED,
        dtype=g.dtype,
        k=top_k,
        normalize_routing_weights=1,
        activation_type=_GATINGS[kind],
        activation_alpha=1.0,
        activation_beta=0.0,
        swiglu_fusion=1,
        **(quantization if is_quantized else {}),
    )
    mixed = g.resized(mixed, round_up(width, GROUP), width)
    if op["normalize"]:
        return mixed
    total = g.op("ReduceSum", _largest(g, g.op("Softmax", logits), top_k), g.constant([1]))
    return g.op("Mul", mixed, g.cast(total, g.dtype))


def _only_chosen(g: Emitter, logits: Value, top_k: int) -> Value:
    """Chooses in float32. The kernel takes 16-bit logits, whose ties would pick other experts."""
    largest = _largest(g, logits, top_k)
    unchosen = g.op("Less", logits, g.columns(largest, top_k - 1, top_k), dtype=torch.bool)
    shifted = g.op("Sub", logits, g.columns(largest, 0, 1))
    return g.op("Where", unchosen, g.constant(_UNCHOSEN, logits.dtype), shifted, dtype=logits.dtype)


def _largest(g: Emitter, x: Value, count: int) -> Value:
    return g.op_with_outputs("TopK", [x, g.constant([count])], [x.dtype, torch.int64])[0]


def _experts(
    g: Emitter, matrix: Matrix, shape: tuple[int, int, int, int], is_quantized: bool
) -> list[Value]:
    """Pads both sizes to whole groups, and puts each gate's row beside its up's."""
    experts, halves, outputs, inputs = shape
    rows, columns = round_up(outputs, GROUP), round_up(inputs, GROUP)

    def arranged(x: Tensor) -> Tensor:
        stacked = x.reshape(experts, halves, outputs, -1)
        return functional.pad(stacked, (0, 0, 0, rows - outputs)).transpose(1, 2)

    def read() -> Sequence[Tensor]:
        encoded = matrix.encoded()
        if is_quantized:
            return _as_bytes(*map(arranged, in_whole_groups(encoded)))
        values = encoded.values if encoded.scales is None else encoded.decode()
        return [arranged(functional.pad(values, (0, columns - inputs)))]

    leading = (experts, rows * halves)
    slots = [Slot(matrix.name, g.dtype, (*leading, columns))]
    if is_quantized:
        slots = _level_slots(g, matrix, leading, columns // GROUP)
    return g.stored((matrix, shape), slots, read)
