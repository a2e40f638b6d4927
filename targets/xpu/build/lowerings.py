"""Each op in OpenVINO's ops. Norms and rotations take the shapes that its plugins fuse."""

from collections.abc import Callable

import numpy as np
import openvino.opset13 as ops
from torch.fx import Node

from aotpack.builder.graph import weight_of, width_of
from aotpack.builder.lowering.target_rules import TargetRules
from aotpack.builder.ops import PAGED_ATTENTIONS
from aotpack.builder.passes.pad_heads import pad_heads
from aotpack.builder.passes.patterns import Call
from aotpack.targets.xpu.build import recurrent
from aotpack.targets.xpu.build.activations import ACTIVATIONS, gated
from aotpack.targets.xpu.build.attention import encoder_attention, paged_attention, resize_heads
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
from aotpack.targets.xpu.build.experts import routed_experts
from aotpack.targets.xpu.build.primitives import PRIMITIVES


def _embedding_bag(g: Emitter, node: Node, ids: Node, shares: Node, table: Node) -> Output:
    rows = ops.gather(g.value(table), g.value(ids), 0)
    return ops.reduce_sum(ops.multiply(rows, ops.unsqueeze(g.value(shares), [2])), [1])


def _linear(g: Emitter, node: Node, x: Node, weight: Node, bias: Node | None) -> Output:
    matrix, inputs = g.matrix(weight)
    product = ops.matmul(resized(g.value(x), inputs), matrix, False, True)
    return ops.add(product, g.value(bias)) if bias else product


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
    **PRIMITIVES,
    "embedding": lambda g, node, ids, weight: g.matrix_rows(weight, flat(g.value(ids))),
    "embedding_bag": _embedding_bag,
    "linear": _linear,
    "routed_experts": routed_experts,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "activation": lambda g, node, x, kind: ACTIVATIONS[kind](g.value(x)),
    "gated_activation": lambda g, node, x, kind: gated(g.value(x), kind),
    "add": lambda g, node, x, other: ops.add(g.value(x), g.value(other)),
    "mul": lambda g, node, x, other: ops.multiply(g.value(x), g.value(other)),
    "columns": lambda g, node, x, start, end: span(g.value(x), start, end),
    "select_rows": _select_rows,
    "replace_rows": _replace_rows,
    "regroup": lambda g, node, x, width: ops.reshape(g.value(x), [-1, width], False),
    "rotary_table": _rotary_table,
    "apply_rotary_emb": _apply_rotary_emb,
    "paged_attention": paged_attention,
    "biased_paged_attention": paged_attention,
    "mm_encoder_attention": encoder_attention,
    "biased_encoder_attention": encoder_attention,
    "softplus": lambda g, node, x: ops.softplus(g.value(x)),
    "clamp": lambda g, node, x, low, high: ops.clamp(g.value(x), low, high),
    "causal_conv1d": recurrent.causal_conv1d,
    "ssd_recurrence": recurrent.ssd_recurrence,
    "gated_delta": recurrent.gated_delta,
}
# PagedAttention's GPU kernels work in subgroups of 16. It takes no layer with a soft cap.
RULES = TargetRules(
    legalizations=[pad_heads(Call(*PAGED_ATTENTIONS, softcap=0), multiple=16)],
    built_in={**LOWERINGS, "resize_heads": resize_heads},
)
