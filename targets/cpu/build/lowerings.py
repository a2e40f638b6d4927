"""Each op's call into native/kernels.h. A lowering takes the op's own arguments."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.fx import Node

from aotpack.builder.graph import weight_of, width_of
from aotpack.builder.lowering.target_rules import TargetRules
from aotpack.builder.weights import Matrix
from aotpack.targets.cpu.build import attention, columns, latent, loops, recurrent
from aotpack.targets.cpu.build.emitter import Emitter, Place
from aotpack.targets.cpu.build.fusion import FUSIONS
from aotpack.targets.cpu.build.packing import scratch_row_bytes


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
    norm: tuple[str, Place] | None = None,
) -> None:
    """`norm` is the C of a norm to run first, and where that writes the layer's input."""
    matrix, (norm_call, source) = weight_of(weight), norm or (None, c.view(x))
    c.call(
        "linear",
        "Linear",
        rows=c.rows(node),
        out=c.result(node, gaps=True),
        x=source,
        norm=norm_call,
        residual=residual and c.view(residual),
        bias=bias and c.constant(c.weights.bias(weight_of(bias), gated)),
        weight=c.matrix(matrix, gated),
        activation=activation and activation.upper(),
        gated=gated,
        scratch=c.scratch(node, scratch_row_bytes(matrix.format, width_of(x))),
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


def _regroup(c: Emitter, node: Node, x: Node, width: int) -> None:
    place = c.view(x)
    if place.stride == width_of(x):
        c.alias(node, replace(place, stride=width))
    else:
        columns.copy(c, x, replace(c.result(node), stride=width_of(x)), c.rows(x))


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


def _routed_experts(c: Emitter, node: Node, experts: int, form: str, **op: Any) -> None:
    up, down, top_k = weight_of(op["up"]), weight_of(op["down"]), width_of(op["ids"])
    scratch = c.scratch(node, max(scratch_row_bytes(m.format, m.shape[1]) for m in (up, down)))

    def layer(matrix: Matrix, bias: Node | None, gated: bool, **epilogue: Any) -> str:
        weight = c.matrix(matrix, gated, stacked=experts)
        biases = bias and c.constant(c.weights.bias(weight_of(bias), gated, stacked=experts))
        return c.struct(weight=weight, bias=biases, gated=gated, **epilogue, scratch=scratch)

    gated = form == "gated"
    between = {"limit": op["limit"], "offset": op["offset"]} if gated else {}
    between |= {"activation": op["kind"].upper(), "squared": form == "squared"}
    c.launch(
        node,
        "routed_experts",
        "Experts",
        experts=experts,
        top_k=top_k,
        **{name: op[name] for name in ("x", "ids", "shares")},
        up=layer(up, op["up_bias"], gated, **between),
        down=layer(down, op["down_bias"], gated=False),
        slots=c.scratch(node, top_k * 4),
        wide=c.scratch(node, top_k * width_of(node) * 4),
        inner=c.scratch(node, top_k * down.shape[1] * 4),
    )


LOWERINGS: dict[str, Callable[..., None]] = {
    "embedding": _embedding,
    "embedding_bag": _embedding_bag,
    "linear": _linear,
    "routed_experts": _routed_experts,
    "rms_norm": _norm,
    "layer_norm": _norm,
    "select_rows": _select_rows,
    "replace_rows": _replace_rows,
    "regroup": _regroup,
    "rotary_table": _rotary_table,
    "apply_rotary_emb": _apply_rotary_emb,
    **attention.LOWERINGS,
    **loops.LOWERINGS,
    **columns.LOWERINGS,
    **recurrent.LOWERINGS,
}
RULES = TargetRules(
    fusions=(latent.cache_latent, *FUSIONS),
    built_in={
        **LOWERINGS,
        "linear_with_epilogue": _linear,
        "linear_with_norm": _linear_with_norm,
        "linear_by_head": latent.lower_linear_by_head,
        "pointwise_loop": loops.pointwise_loop,
        "result": lambda *_, **__: None,
        **{f"{name}_with_rotary": lower for name, lower in attention.LOWERINGS.items()},
    },
)
