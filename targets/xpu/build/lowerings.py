"""Each op in OpenVINO's ops. Norms and rotations take the shapes that its plugins fuse."""

from collections.abc import Callable
from typing import Any

import numpy as np
import openvino.opset13 as ops
from openvino.opset17 import grouped_matmul
from torch.fx import Node

from aotpack.builder.graph import weight_of, width_of
from aotpack.builder.lowering.target_rules import TargetRules
from aotpack.builder.passes.pad_heads import pad_heads
from aotpack.builder.passes.patterns import Call
from aotpack.targets.xpu.build import recurrent
from aotpack.targets.xpu.build.activations import ACTIVATIONS
from aotpack.targets.xpu.build.attention import mm_encoder_attention, paged_attention, resize_heads
from aotpack.targets.xpu.build.emitter import (
    Emitter,
    Output,
    as_rows,
    flat,
    floats,
    precise,
    resized,
    span,
)


def _embedding_bag(g: Emitter, node: Node, ids: Node, shares: Node, table: Node) -> Output:
    rows = ops.gather(g.value(table), g.value(ids), 0)
    return ops.reduce_sum(ops.multiply(rows, ops.unsqueeze(g.value(shares), [2])), [1])


def _linear(g: Emitter, node: Node, x: Node, weight: Node, bias: Node | None) -> Output:
    matrix, inputs = g.matrix(weight)
    product = ops.matmul(resized(g.value(x), inputs), matrix, False, True)
    return ops.add(product, g.value(bias)) if bias else product


def _fused_moe(g: Emitter, node: Node, x: Node, gate_up: Node, down: Node, **op: Any) -> Output:
    """Sorts the pairs of row and expert by expert, so that each expert has one run of rows."""
    router_logits, top_k = op["router_logits"], op["top_k"]
    experts = width_of(router_logits)
    likeliest = ops.topk(ops.softmax(g.value(router_logits), 1), top_k, 1, "max", "value")
    shares, chosen = likeliest.output(0), flat(likeliest.output(1))
    if op["normalize"]:
        shares = ops.divide(shares, ops.reduce_sum(shares, [1], True))
    pairs = ops.gather(ops.shape_of(chosen, "i32"), 0, 0)
    order = ops.topk(chosen, pairs, 0, "min", "value").output(1)
    places = ops.scatter_update(order, order, ops.range(np.int32(0), pairs, np.int32(1), "i32"), 0)
    up_to = ops.less_equal(chosen, np.arange(experts, dtype=np.int32)[:, None])
    ends = ops.reduce_sum(ops.convert(up_to, "i32"), [1])

    def product(rows: Output, weight: Node) -> Output:
        matrices, inputs = g.matrix(weight, experts)
        return grouped_matmul(resized(rows, inputs), matrices, ends)

    rows = ops.gather(g.value(x), ops.divide(order, np.int32(top_k)), 0)
    results = product(_gated(product(rows, gate_up), op["kind"]), down)
    by_row = ops.reshape(ops.gather(results, places, 0), [-1, top_k, width_of(node)], False)
    return ops.reduce_sum(ops.multiply(by_row, ops.unsqueeze(shares, [2])), [1])


def _rms_norm(g: Emitter, node: Node, x: Node, weight: Node, epsilon: float) -> Output:
    runs = g.runs(x, *weight_of(weight).shape)
    mean_square = ops.reduce_mean(ops.power(runs, floats(2)), [-1], True)
    inverse = ops.power(ops.sqrt(ops.add(mean_square, floats(epsilon))), floats(-1))
    return as_rows(ops.multiply(ops.multiply(runs, inverse), g.value(weight)), node)


def _layer_norm(
    g: Emitter, node: Node, x: Node, weight: Node, bias: Node | None, epsilon: float
) -> Output:
    normal = ops.mvn(g.runs(x, *weight_of(weight).shape), [2], True, epsilon, "inside_sqrt")
    scaled = ops.multiply(normal, g.value(weight))
    return as_rows(ops.add(scaled, g.value(bias)) if bias else scaled, node)


def _gated(x: Output, kind: str) -> Output:
    half = x.get_output_partial_shape(0)[1].get_length() // 2
    gate, up = ops.variadic_split(x, -1, [half, half]).outputs()
    return ops.multiply(ACTIVATIONS[kind](gate), up)


def _select_rows(g: Emitter, node: Node, x: Node, indices: Node) -> Output:
    return ops.gather(g.value(x), flat(g.value(indices)), 0)


def _replace_rows(g: Emitter, node: Node, x: Node, source: Node, indices: Node) -> Output:
    replaced = ops.greater(g.value(indices), np.int32(0))
    return ops.select(replaced, _select_rows(g, node, source, indices), g.value(x))


def _rotary_table(
    g: Emitter, node: Node, positions: Node, frequencies: Node, scale: float
) -> Output:
    # In float16, an angle of a thousand would be off by a quarter of a radian.
    along = precise(ops.convert(ops.unsqueeze(g.value(positions), [2]), "f32"))
    turns = precise(ops.multiply(along, precise(g.value(frequencies))))
    angles = precise(ops.reduce_sum(turns, [1]))
    table = ops.concat([precise(ops.cos(angles)), precise(ops.sin(angles))], 1)
    return ops.multiply(table, floats(scale))


def _apply_rotary_emb(g: Emitter, node: Node, x: Node, table: Node, head_dim: int) -> Output:
    pairs = width_of(table) // 2

    def doubled(start: int) -> Output:
        half = ops.reshape(span(g.value(table), start, start + pairs), [0, 1, 1, pairs], True)
        return ops.concat([half, half], 3)

    cos, sin = g.shared(table, lambda: (doubled(0), doubled(pairs)))
    heads = ops.reshape(g.value(x), [0, width_of(x) // head_dim, 1, head_dim], True)
    part = resized(heads, 2 * pairs)
    second = span(part, pairs, np.iinfo(np.int64).max)
    swapped = ops.concat([ops.multiply(second, floats(-1)), span(part, 0, pairs)], -1)
    rotated = ops.add(ops.multiply(part, cos), ops.multiply(swapped, sin))
    if 2 * pairs < head_dim:
        rotated = ops.concat([rotated, span(heads, 2 * pairs, head_dim)], -1)
    return as_rows(rotated, node)


LOWERINGS: dict[str, Callable[..., Output]] = {
    "embedding": lambda g, node, ids, weight: g.matrix_rows(weight, flat(g.value(ids))),
    "embedding_bag": _embedding_bag,
    "linear": _linear,
    "fused_moe": _fused_moe,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "activation": lambda g, node, x, kind: ACTIVATIONS[kind](g.value(x)),
    "gated_activation": lambda g, node, x, kind: _gated(g.value(x), kind),
    "add": lambda g, node, x, other: ops.add(g.value(x), g.value(other)),
    "mul": lambda g, node, x, other: ops.multiply(g.value(x), g.value(other)),
    "columns": lambda g, node, x, start, end: span(g.value(x), start, end),
    "select_rows": _select_rows,
    "replace_rows": _replace_rows,
    "regroup": lambda g, node, x, width: ops.reshape(g.value(x), [-1, width], False),
    "rotary_table": _rotary_table,
    "apply_rotary_emb": _apply_rotary_emb,
    "paged_attention": paged_attention,
    "mm_encoder_attention": mm_encoder_attention,
    "softplus": lambda g, node, x: ops.softplus(g.value(x)),
    "clamp": lambda g, node, x, low, high: ops.clamp(g.value(x), low, high),
    "causal_conv1d": recurrent.causal_conv1d,
    "ssd_recurrence": recurrent.ssd_recurrence,
    "gated_delta": recurrent.gated_delta,
}
# PagedAttention's GPU kernels work in subgroups of 16. Capped attention is made of plain ops.
RULES = TargetRules(
    legalizations=[pad_heads(Call("paged_attention", softcap=0), multiple=16)],
    built_in={**LOWERINGS, "resize_heads": resize_heads},
)
