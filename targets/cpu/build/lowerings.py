"""Each op's call into native/kernels.h. A lowering takes the op's own arguments."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch.fx import Node

from aotpack.builder.graph import weight_of, width_of
from aotpack.builder.lowering.target_rules import TargetRules
from aotpack.targets.cpu.build import attention, recurrent
from aotpack.targets.cpu.build.emitter import Emitter, Place, initializer
from aotpack.targets.cpu.build.fusion import FUSIONS
from aotpack.targets.cpu.build.packing import FORMATS, scratch_row_bytes

_CHOICE_BYTES = 12


def _embedding(c: Emitter, node: Node, ids: Node, weight: Node) -> None:
    matrix = weight_of(weight)
    c.require(f"all_below({c.tensor(ids)}, {matrix.shape[0]})", f"{ids.name} is out of range")
    c.call(
        "embedding",
        "Embedding",
        rows=c.rows(node),
        out=c.result(node),
        ids=f"{c.tensor(ids)}.data",
        weight=c.matrix(matrix),
    )


def _embedding_bag(c: Emitter, node: Node, ids: Node, shares: Node, table: Node) -> None:
    entries = weight_of(table).shape[0]
    c.require(f"all_below({c.tensor(ids)}, {entries})", f"{ids.name} is out of range")
    c.call(
        "embedding_bag",
        "EmbeddingBag",
        rows=c.rows(node),
        width=width_of(node),
        taps=width_of(ids),
        out=c.result(node),
        shares=c.view(shares),
        ids=f"{c.tensor(ids)}.data",
        table=c.floats(table),
    )


def _linear(
    c: Emitter,
    node: Node,
    x: Node,
    weight: Node,
    bias: Node | None,
    activation: str | None = None,
    gated: bool = False,
    residual: Node | None = None,
    quantized_input: bool = False,
    quantize_for: str | None = None,
    norm: tuple[str, Place] | None = None,
) -> None:
    """`norm` is the C of a norm to run first, and where that writes the layer's input."""
    matrix, (norm_call, source) = weight_of(weight), norm or (None, c.view(x))
    if quantize_for:
        quantized = c.private_result(node, scratch_row_bytes(quantize_for, width_of(node)))
        out = {"rounded_out": f"{{&{FORMATS[quantize_for].symbol}, {quantized}}}"}
    else:
        out = {"out": str(c.result(node, gaps=True))}
    row_bytes = scratch_row_bytes(matrix.format, width_of(x))
    c.call(
        "linear",
        "Linear",
        rows=c.rows(node),
        **out,
        x=None if quantized_input else source,
        norm=norm_call,
        residual=residual and c.view(residual),
        bias=bias and c.constant(c.weights.bias(weight_of(bias), gated)),
        weight=c.matrix(matrix, gated),
        activation=activation and activation.upper(),
        gated=gated,
        scratch=source.base if quantized_input else c.scratch(node, row_bytes),
    )


def _linear_with_norm(c: Emitter, node: Node, x: Node, norm: Any, **linear: Any) -> None:
    """Its results' nodes get their places here. That of the norm is gone if nothing reads it."""
    product, *normed = node.users
    width = width_of(x)
    out = c.result(normed[0]) if normed else Place(str(c.scratch(node, 4 * width)), width)
    call = f"&(Norm){initializer(**_norm_fields(c, out, x, **norm))}"
    _linear(c, product, x, **linear, norm=(call, out))


def _norm(c: Emitter, node: Node, **arguments: Any) -> None:
    c.call("norm", "Norm", **_norm_fields(c, c.result(node), **arguments))


def _norm_fields(
    c: Emitter, out: Place, x: Node, weight: Node, epsilon: float, **layer_norm: Node | None
) -> dict[str, object]:
    return {
        "rows": c.rows(x),
        "width": width_of(x),
        "span": weight_of(weight).shape[0],
        "out": out,
        "x": c.view(x),
        "weight": c.floats(weight),
        "bias": c.floats(layer_norm.get("bias")),
        "epsilon": float(epsilon),
        "centered": bool(layer_norm),
    }


def _pointwise(c: Emitter, node: Node, **fields: object) -> None:
    size = {"rows": c.rows(node), "width": width_of(node)}
    c.call("pointwise", "Pointwise", **size, out=c.result(node), **fields)


def _activation(c: Emitter, node: Node, x: Node, kind: str) -> None:
    _pointwise(c, node, left=c.view(x), activation=kind.upper())


def _gated_activation(c: Emitter, node: Node, x: Node, kind: str) -> None:
    gate, up = c.view(x), c.view(x).shifted(width_of(node))
    _pointwise(c, node, left=gate, right=up, activation=kind.upper(), combination="TIMES")


def _binary(c: Emitter, node: Node, x: Node, other: Node, combination: str) -> None:
    _pointwise(c, node, left=c.view(x), right=c.view(other), combination=combination)


def _columns(c: Emitter, node: Node, x: Node, start: int, end: int) -> None:
    c.alias(node, c.view(x).shifted(start))


def _regroup(c: Emitter, node: Node, x: Node, width: int) -> None:
    place = c.view(x)
    if place.stride == width_of(x):
        c.alias(node, replace(place, stride=width))
    else:
        out = replace(c.result(node), stride=width_of(x))
        c.call("pointwise", "Pointwise", rows=c.rows(x), width=width_of(x), out=out, left=place)


def _replace_rows(c: Emitter, node: Node, x: Node, source: Node, indices: Node) -> None:
    _select_rows(c, node, source, indices, otherwise=c.view(x))


def _select_rows(
    c: Emitter, node: Node, x: Node, indices: Node, otherwise: Place | None = None
) -> None:
    c.require(f"all_below({c.tensor(indices)}, {c.rows(x)})", f"{indices.name} is out of range")
    c.call(
        "select_rows",
        "SelectRows",
        rows=c.rows(node),
        width=width_of(node),
        out=c.result(node),
        x=c.view(x),
        indices=f"{c.tensor(indices)}.data",
        otherwise=otherwise,
    )


def _rotary_table(c: Emitter, node: Node, positions: Node, frequencies: Node, scale: float) -> None:
    c.call(
        "rotary_table",
        "RotaryTable",
        rows=c.rows(node),
        axes=width_of(positions),
        pairs=width_of(node) // 2,
        out=c.result(node),
        positions=f"{c.tensor(positions)}.data",
        frequencies=c.floats(frequencies),
        scale=float(scale),
    )


def _apply_rotary_emb(c: Emitter, node: Node, x: Node, table: Node, head_dim: int) -> None:
    c.call(
        "apply_rotary_emb",
        "Rotary",
        rows=c.rows(node),
        width=width_of(node),
        head_dim=head_dim,
        pairs=width_of(table) // 2,
        out=c.result(node),
        x=c.view(x),
        table=c.view(table),
    )


def _fused_moe(
    c: Emitter,
    node: Node,
    x: Node,
    router_logits: Node,
    gate_up: Node,
    down: Node,
    top_k: int,
    normalize: bool,
    kind: str,
) -> None:
    experts, matrices = width_of(router_logits), (weight_of(gate_up), weight_of(down))
    c.call(
        "fused_moe",
        "Experts",
        rows=c.rows(node),
        experts=experts,
        top_k=int(top_k),
        out=c.result(node),
        x=c.view(x),
        router_logits=c.view(router_logits),
        gate_up=c.matrix(matrices[0], gated=True, stacked=experts),
        down=c.matrix(matrices[1], stacked=experts),
        activation=kind.upper(),
        normalize=normalize,
        choices=c.scratch(node, top_k * _CHOICE_BYTES),
        wide=c.scratch(node, top_k * width_of(x) * 4),
        inner=c.scratch(node, top_k * matrices[1].shape[1] * 4),
        scratch=c.scratch(node, max(scratch_row_bytes(m.format, m.shape[1]) for m in matrices)),
    )


LOWERINGS: dict[str, Callable[..., None]] = {
    "embedding": _embedding,
    "embedding_bag": _embedding_bag,
    "linear": _linear,
    "fused_moe": _fused_moe,
    "rms_norm": _norm,
    "layer_norm": _norm,
    "activation": _activation,
    "gated_activation": _gated_activation,
    "add": partial(_binary, combination="PLUS"),
    "mul": partial(_binary, combination="TIMES"),
    "columns": _columns,
    "select_rows": _select_rows,
    "replace_rows": _replace_rows,
    "regroup": _regroup,
    "rotary_table": _rotary_table,
    "apply_rotary_emb": _apply_rotary_emb,
    "paged_attention": attention.paged_attention,
    "mm_encoder_attention": attention.mm_encoder_attention,
    **recurrent.LOWERINGS,
}
RULES = TargetRules(
    FUSIONS,
    {
        **LOWERINGS,
        "linear_with_epilogue": _linear,
        "linear_with_norm": _linear_with_norm,
        "result": lambda *_, **__: None,
        "paged_attention_with_rotary": attention.paged_attention,
        "mm_encoder_attention_with_rotary": attention.mm_encoder_attention,
    },
)
