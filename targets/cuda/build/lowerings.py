"""Each op in ONNX, with ONNX Runtime's fused ops where it has them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from aotpack.builder.graph import op_name, weight_of, width_of
from aotpack.builder.lowering.target_rules import TargetRules
from aotpack.builder.ops import ATTENTIONS
from aotpack.builder.passes.pad_heads import pad_heads
from aotpack.builder.passes.patterns import Call
from aotpack.targets.cuda.build import recurrent
from aotpack.targets.cuda.build.attention import encoder_attention, paged_attention, resize_heads
from aotpack.targets.cuda.build.emitter import FUSED, Emitter, Value
from aotpack.targets.cuda.build.experts import fused_moe, routed_experts
from aotpack.targets.cuda.build.fusion import FUSIONS
from aotpack.targets.cuda.build.matrices import embedding, linear
from aotpack.targets.cuda.build.primitives import PRIMITIVES

_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "silu": ("QuickGelu", {"domain": FUSED, "alpha": 1.0}),
    "gelu": ("Gelu", {"domain": FUSED}),
    "gelu_tanh": ("FastGelu", {"domain": FUSED}),
    "quick_gelu": ("QuickGelu", {"domain": FUSED, "alpha": 1.702}),
    "relu": ("Relu", {}),
    "sigmoid": ("Sigmoid", {}),
    "tanh": ("Tanh", {}),
}
_NORMS = {"rms_norm": "SimplifiedLayerNormalization", "layer_norm": "LayerNormalization"}


def _embedding_bag(g: Emitter, node: Node, ids: Node, shares: Node, table: Node) -> Value:
    rows = g.op("Gather", g.value(table, torch.float32), g.value(ids))
    weighted = g.op("Mul", rows, g.reshape(g.value(shares, torch.float32), 0, -1, 1))
    return g.op("ReduceSum", weighted, g.constant([1]), keepdims=0)


def _norm(
    g: Emitter, node: Node, x: Node, weight: Node, epsilon: float, bias: Node | None = None
) -> Value:
    (length,) = weight_of(weight).shape
    is_whole = length == width_of(x)
    normal = g.op(
        _NORMS[str(op_name(node))],
        g.value(x) if is_whole else g.reshape(g.value(x), -1, length),
        g.value(weight),
        g.value(bias) if bias else None,
        epsilon=float(epsilon),
        axis=-1,
    )
    return normal if is_whole else g.reshape(normal, -1, width_of(x))


def _rms_norm_with_rotary(
    g: Emitter, node: Node, x: Node, weight: Node, epsilon: float, table: Node
) -> Value:
    (head_dim,) = weight_of(weight).shape
    rotated = g.op(
        "RMSNormRotary",
        g.reshape(g.value(x), 1, -1, width_of(x) // head_dim, head_dim),
        g.value(weight, torch.float32),
        g.constant([0]),
        *_cosines_and_sines(g, table, torch.float32),
        domain=FUSED,
        epsilon=float(epsilon),
        rotary_embedding_dim=width_of(table),
        output_fp16=int(g.dtype == torch.float16),
    )
    return g.reshape(rotated, -1, width_of(x))


def _add_with_norm(g: Emitter, node: Node, x: Node, other: Node, norm: Any) -> list[Value]:
    weights = [g.value(w) for w in (norm["weight"], norm.get("bias")) if w]
    normed, total = g.op_with_outputs(
        "Skip" + _NORMS["layer_norm" if "bias" in norm else "rms_norm"],
        [g.value(x), g.value(other), *weights],
        [g.dtype, None, None, g.dtype],
        FUSED,
        {"epsilon": float(norm["epsilon"])},
    )
    return [total, normed]


def _clamp(g: Emitter, node: Node, x: Node, low: float, high: float) -> Value:
    limits = (g.constant(limit, torch.float32) for limit in (low, high))
    return g.op("Clip", g.value(x, torch.float32), *limits)


def _activation(g: Emitter, node: Node, x: Node, kind: str) -> Value:
    return _activated(g, g.operands(node, x)[0], kind, width_of(node))


def _activated(g: Emitter, x: Value, kind: str, width: int) -> Value:
    op_type, attributes = _ACTIVATIONS[kind]
    if op_type == "FastGelu" and width % 2:  # in float16 it takes pairs, and skips an odd one out
        return g.cast(g.op(op_type, g.cast(x, torch.float32), **attributes), x.dtype)
    return g.op(op_type, x, **attributes)


def _gated_activation(g: Emitter, node: Node, x: Node, kind: str) -> Value:
    if kind == "silu":
        return g.op("SwiGLU", g.value(x), domain=FUSED)
    halves = {"axis": 1, "num_outputs": 2}
    gate, up = g.op_with_outputs("Split", [g.value(x)], [g.dtype] * 2, attributes=halves)
    return g.op("Mul", _activated(g, gate, kind, width_of(node)), up)


def _replace_rows(g: Emitter, node: Node, x: Node, source: Node, indices: Node) -> Value:
    replaced = g.op("Greater", g.value(indices), g.constant(0, torch.int32), dtype=torch.bool)
    rows = g.rows(g.value(source, torch.float32), indices)  # Where takes no bfloat16
    return g.op("Where", replaced, rows, g.value(x, torch.float32), dtype=torch.float32)


def _rotary_table(
    g: Emitter, node: Node, positions: Node, frequencies: Node, scale: float
) -> Value:
    along = g.reshape(g.cast(g.value(positions), torch.float32), 0, -1, 1)
    turns = g.op("Mul", along, g.value(frequencies, torch.float32))
    angles = g.op("ReduceSum", turns, g.constant([1]), keepdims=0)
    table = g.op("Concat", g.op("Cos", angles), g.op("Sin", angles), axis=1)
    return table if scale == 1 else g.op("Mul", table, g.constant(scale, torch.float32))


def _apply_rotary_emb(g: Emitter, node: Node, x: Node, table: Node, head_dim: int) -> Value:
    rotated = g.op(
        "RotaryEmbedding",
        g.reshape(g.value(x), 1, -1, width_of(x)),
        g.constant([0]),
        *_cosines_and_sines(g, table, g.dtype),
        domain=FUSED,
        num_heads=width_of(x) // head_dim,
        rotary_embedding_dim=width_of(table),
    )
    return g.reshape(rotated, -1, width_of(x))


def _cosines_and_sines(g: Emitter, table: Node, dtype: torch.dtype) -> list[Value]:
    """To the kernels, a step is one sequence that starts at 0, so row i takes row i of these."""
    pairs = width_of(table) // 2

    def half(start: int) -> Value:
        whole = g.value(table, dtype)
        return g.shared((whole, start), lambda: g.columns(whole, start, start + pairs))

    return [half(0), half(pairs)]


LOWERINGS: dict[str, Callable[..., Value]] = {
    **PRIMITIVES,
    "embedding": embedding,
    "embedding_bag": _embedding_bag,
    "linear": linear,
    "routed_experts": routed_experts,
    "fused_moe": fused_moe,
    "rms_norm": _norm,
    "layer_norm": _norm,
    "activation": _activation,
    "gated_activation": _gated_activation,
    "add": lambda g, node, x, other: g.op("Add", *g.operands(node, x, other)),
    "mul": lambda g, node, x, other: g.op("Mul", *g.operands(node, x, other)),
    "clamp": _clamp,
    "columns": lambda g, node, x, start, end: g.columns(*g.operands(node, x), start, end),
    "select_rows": lambda g, node, x, indices: g.rows(*g.operands(node, x), indices),
    "replace_rows": _replace_rows,
    "regroup": lambda g, node, x, width: g.reshape(*g.operands(node, x), -1, width),
    "rotary_table": _rotary_table,
    "apply_rotary_emb": _apply_rotary_emb,
    "paged_attention": paged_attention,
    "biased_paged_attention": paged_attention,
    "mm_encoder_attention": encoder_attention,
    "biased_encoder_attention": encoder_attention,
    "softplus": lambda g, node, x: g.op("Softplus", g.value(x, torch.float32)),
    "causal_conv1d": recurrent.causal_conv1d,
    "ssd_recurrence": recurrent.ssd_recurrence,
    "gated_delta": recurrent.gated_delta,
}
RULES = TargetRules(
    fusions=FUSIONS,
    legalizations=[pad_heads(Call(*ATTENTIONS), multiple=8)],
    built_in={
        **LOWERINGS,
        "add_with_norm": _add_with_norm,
        "rms_norm_with_rotary": _rms_norm_with_rotary,
        "result": lambda g, node, x, index: g.results[x][index],
        "resize_heads": resize_heads,
    },
)
