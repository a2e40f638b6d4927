"""Each op's call into native/kernels.h. A lowering takes the op's own arguments."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch.fx import Node

from aotpack.builder.graph import weight_of, width_of
from aotpack.builder.lowering.target_rules import TargetRules
from aotpack.targets.cpu.build import attention, recurrent
from aotpack.targets.cpu.build.emitter import Emitter, Place
from aotpack.targets.cpu.build.fusion import FUSIONS
from aotpack.targets.cpu.build.packing import FORMATS, scratch_row_bytes

_CHOICE_BYTES = 12


def _embedding(c: Emitter, node: Node, ids: Node, weight: Node) -> None:
    c.require_below(ids, weight_of(weight).shape[0])
    c.launch(node, "embedding", "Embedding", ids=ids, weight=c.matrix(weight_of(weight)))


def _embedding_bag(c: Emitter, node: Node, ids: Node, shares: Node, table: Node) -> None:
    c.require_below(ids, weight_of(table).shape[0])
    sizes = {"width": width_of(node), "taps": width_of(ids)}
    c.launch(node, "embedding_bag", "EmbeddingBag", **sizes, shares=shares, ids=ids, table=table)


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
        out = {"quantized_out": f"{{&{FORMATS[quantize_for].symbol}, {quantized}}}"}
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
    """Allocates both results. The normalized input is scratch if nothing else reads it."""
    product, *normed = node.users
    width = width_of(x)
    out = c.result(normed[0]) if normed else Place(str(c.scratch(node, 4 * width)), width)
    call = c.struct(rows=c.rows(x), out=out, **_norm_fields(x, **norm))
    _linear(c, product, x, **linear, norm=(f"&(Norm){call}", out))


def _norm(c: Emitter, node: Node, **arguments: Any) -> None:
    c.launch(node, "norm", "Norm", **_norm_fields(**arguments))


def _norm_fields(x: Node, **norm: Any) -> dict[str, object]:
    (span,) = weight_of(norm["weight"]).shape
    return {"width": width_of(x), "span": span, "x": x, **norm, "centered": "bias" in norm}


def _pointwise(c: Emitter, node: Node, **fields: object) -> None:
    c.launch(node, "pointwise", "Pointwise", width=width_of(node), **fields)


def _gated_activation(c: Emitter, node: Node, x: Node, kind: str) -> None:
    up = c.view(x).shifted(width_of(node))
    _pointwise(c, node, left=x, right=up, activation=kind.upper(), combination="TIMES")


def _binary(c: Emitter, node: Node, x: Node, other: Node, combination: str) -> None:
    _pointwise(c, node, left=c.view(x), right=c.view(other), combination=combination)


def _regroup(c: Emitter, node: Node, x: Node, width: int) -> None:
    place = c.view(x)
    if place.stride == width_of(x):
        c.alias(node, replace(place, stride=width))
    else:
        out = replace(c.result(node), stride=width_of(x))
        c.call("pointwise", "Pointwise", rows=c.rows(x), width=width_of(x), out=out, left=place)


def _select_rows(c: Emitter, node: Node, x: Node, indices: Node, **more: Node) -> None:
    c.require_below(indices, c.rows(x))
    c.launch(node, "select_rows", "SelectRows", width=width_of(node), x=x, indices=indices, **more)


def _replace_rows(c: Emitter, node: Node, x: Node, source: Node, indices: Node) -> None:
    _select_rows(c, node, source, indices, otherwise=x)


def _rotary_table(c: Emitter, node: Node, **arguments: Any) -> None:
    sizes = {"axes": width_of(arguments["positions"]), "pairs": width_of(node) // 2}
    c.launch(node, "rotary_table", "RotaryTable", **sizes, **arguments)


def _apply_rotary_emb(c: Emitter, node: Node, **arguments: Any) -> None:
    sizes = {"width": width_of(node), "pairs": width_of(arguments["table"]) // 2}
    c.launch(node, "apply_rotary_emb", "Rotary", **sizes, **arguments)


def _fused_moe(c: Emitter, node: Node, gate_up: Node, down: Node, kind: str, **rest: Any) -> None:
    experts, top_k = width_of(rest["router_logits"]), rest["top_k"]
    matrices = weight_of(gate_up), weight_of(down)
    c.launch(
        node,
        "fused_moe",
        "Experts",
        experts=experts,
        **rest,
        gate_up=c.matrix(matrices[0], gated=True, stacked=experts),
        down=c.matrix(matrices[1], stacked=experts),
        activation=kind.upper(),
        choices=c.scratch(node, top_k * _CHOICE_BYTES),
        wide=c.scratch(node, top_k * width_of(node) * 4),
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
    "activation": lambda c, node, x, kind: _pointwise(c, node, left=x, activation=kind.upper()),
    "gated_activation": _gated_activation,
    "add": partial(_binary, combination="PLUS"),
    "mul": partial(_binary, combination="TIMES"),
    "columns": lambda c, node, x, start, end: c.alias(node, c.view(x).shifted(start)),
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
    fusions=FUSIONS,
    built_in={
        **LOWERINGS,
        "linear_with_epilogue": _linear,
        "linear_with_norm": _linear_with_norm,
        "result": lambda *_, **__: None,
        "paged_attention_with_rotary": attention.paged_attention,
        "mm_encoder_attention_with_rotary": attention.mm_encoder_attention,
    },
)
