"""Each op in ONNX, with ONNX Runtime's fused ops where it has them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from aotpack.builder.graph import arguments_of, op_name, weight_of, width_of
from aotpack.targets.cuda.build import recurrent
from aotpack.targets.cuda.build.attention import mm_encoder_attention, paged_attention
from aotpack.targets.cuda.build.emitter import FUSED, Emitter, Value
from aotpack.targets.cuda.build.matrices import embedding, fused_moe, linear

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
    if rotary := _rotary_to_join(g, node, length):
        g.results[rotary] = _normed_rotary(g, x, weight, epsilon, arguments_of(rotary)["table"])
        return g.results[rotary]  # nothing else reads the norm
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


def _rotary_to_join(g: Emitter, norm: Node, length: int) -> Node | None:
    """The rotation that alone reads an RMS norm of each head."""
    user = next(iter(norm.users))
    if op_name(norm) != "rms_norm" or len(norm.users) > 1:
        return None
    if g.lowerings.get(str(op_name(user))) is not _apply_rotary_emb:
        return None
    arguments = arguments_of(user)
    return user if arguments["head_dim"] == length and arguments["table"] in g.results else None


def _normed_rotary(g: Emitter, x: Node, weight: Node, epsilon: float, table: Node) -> Value:
    (head_dim,) = weight_of(weight).shape
    turned = g.op(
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
    return g.reshape(turned, -1, width_of(x))


def _add(g: Emitter, node: Node, x: Node, other: Node) -> Value:
    """Where a norm follows, one kernel gives both the sum and the norm."""
    norm = next((user for user in node.users if _can_join(g, user)), None)
    if not norm or other.op == "get_attr":
        return g.op("Add", g.value(x), g.value(other))
    arguments = arguments_of(norm)
    weights = [g.value(w) for w in (arguments["weight"], arguments.get("bias")) if w]
    g.results[norm], total = g.op_with_outputs(
        "Skip" + _NORMS[str(op_name(norm))],
        [g.value(x), g.value(other), *weights],
        [g.dtype, None, None, g.dtype],
        FUSED,
        {"epsilon": float(arguments["epsilon"])},
    )
    return total


def _can_join(g: Emitter, norm: Node) -> bool:
    is_ours = g.lowerings.get(str(op_name(norm))) is _norm  # and no plugin's
    return is_ours and weight_of(arguments_of(norm)["weight"]).shape == (width_of(norm),)


def _mul(g: Emitter, node: Node, x: Node, other: Node) -> Value:
    return g.op("Mul", g.value(x), g.value(other))


def _activation(g: Emitter, node: Node, x: Node, kind: str) -> Value:
    op_type, attributes = _ACTIVATIONS[kind]
    return g.op(op_type, g.value(x), **attributes)


def _gated_activation(g: Emitter, node: Node, x: Node, kind: str) -> Value:
    if kind == "silu":
        return g.op("SwiGLU", g.value(x), domain=FUSED)
    halves = {"axis": 1, "num_outputs": 2}
    gate, up = g.op_with_outputs("Split", [g.value(x)], [g.dtype] * 2, attributes=halves)
    op_type, attributes = _ACTIVATIONS[kind]
    return g.op("Mul", g.op(op_type, gate, **attributes), up)


def _columns(g: Emitter, node: Node, x: Node, start: int, end: int) -> Value:
    return g.columns(g.value(x), start, end)


def _select_rows(g: Emitter, node: Node, x: Node, indices: Node) -> Value:
    return g.rows(g.value(x), indices)


def _replace_rows(g: Emitter, node: Node, x: Node, source: Node, indices: Node) -> Value:
    replaced = g.op("Greater", g.value(indices), g.constant(0, torch.int32), dtype=torch.bool)
    rows = g.rows(g.value(source, torch.float32), indices)  # Where takes no bfloat16
    return g.op("Where", replaced, rows, g.value(x, torch.float32), dtype=torch.float32)


def _regroup(g: Emitter, node: Node, x: Node, width: int) -> Value:
    return g.reshape(g.value(x), -1, width)


def _rotary_table(
    g: Emitter, node: Node, positions: Node, frequencies: Node, scale: float
) -> Value:
    along = g.reshape(g.cast(g.value(positions), torch.float32), 0, -1, 1)
    turns = g.op("Mul", along, g.value(frequencies, torch.float32))
    angles = g.op("ReduceSum", turns, g.constant([1]), keepdims=0)
    table = g.op("Concat", g.op("Cos", angles), g.op("Sin", angles), axis=1)
    return table if scale == 1 else g.op("Mul", table, g.constant(scale, torch.float32))


def _apply_rotary_emb(g: Emitter, node: Node, x: Node, table: Node, head_dim: int) -> Value:
    turned = g.op(
        "RotaryEmbedding",
        g.reshape(g.value(x), 1, -1, width_of(x)),
        g.constant([0]),
        *_cosines_and_sines(g, table, g.dtype),
        domain=FUSED,
        num_heads=width_of(x) // head_dim,
        rotary_embedding_dim=width_of(table),
    )
    return g.reshape(turned, -1, width_of(x))


def _cosines_and_sines(g: Emitter, table: Node, dtype: torch.dtype) -> list[Value]:
    """To the kernels, a step is one sequence that starts at 0, so row i takes row i of these."""
    pairs = width_of(table) // 2

    def half(start: int) -> Value:
        whole = g.value(table, dtype)
        return g.shared((whole, start), lambda: g.columns(whole, start, start + pairs))

    return [half(0), half(pairs)]


LOWERINGS: dict[str, Callable[..., Value]] = {
    "embedding": embedding,
    "embedding_bag": _embedding_bag,
    "linear": linear,
    "fused_moe": fused_moe,
    "rms_norm": _norm,
    "layer_norm": _norm,
    "activation": _activation,
    "gated_activation": _gated_activation,
    "add": _add,
    "mul": _mul,
    "columns": _columns,
    "select_rows": _select_rows,
    "replace_rows": _replace_rows,
    "regroup": _regroup,
    "rotary_table": _rotary_table,
    "apply_rotary_emb": _apply_rotary_emb,
    "paged_attention": paged_attention,
    "mm_encoder_attention": mm_encoder_attention,
    "softplus": recurrent.softplus,
    "causal_conv1d": recurrent.causal_conv1d,
    "ssd_scan": recurrent.ssd_scan,
    "gated_delta": recurrent.gated_delta,
}
