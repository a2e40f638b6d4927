"""Each op's call into native/kernels.h. A lowering takes the op's own arguments."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch.fx import Node

from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import weight_of, width_of
from aotpack.targets.cpu.build.emitter import Emitter, Place, initializer
from aotpack.targets.cpu.build.packing import scratch_row_bytes

BLOCK_SIZE = 16
_LANES = 16
_MAX_HEAD_DIM = 512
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
) -> None:
    matrix = weight_of(weight)
    c.call(
        "linear",
        "Linear",
        rows=c.rows(node),
        out=c.result(node),
        x=c.view(x),
        residual=residual and c.view(residual),
        bias=bias and c.constant(c.weights.bias(weight_of(bias), gated)),
        weight=c.matrix(matrix, gated),
        activation=activation and activation.upper(),
        gated=gated,
        scratch=c.scratch(node, scratch_row_bytes(matrix)),
    )


def _norm(
    c: Emitter,
    node: Node,
    x: Node,
    weight: Node,
    epsilon: float,
    centered: bool,
    bias: Node | None = None,
) -> None:
    c.call(
        "norm",
        "Norm",
        rows=c.rows(node),
        width=width_of(node),
        span=weight_of(weight).shape[0],
        out=c.result(node),
        x=c.view(x),
        weight=c.floats(weight),
        bias=c.floats(bias),
        epsilon=float(epsilon),
        centered=centered,
    )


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


def _paged_attention(
    c: Emitter,
    node: Node,
    q: Node,
    k: Node,
    v: Node,
    cache: Node,
    query_starts: Node,
    context_lengths: Node,
    block_table: Node,
    layer: int,
    head_dim: int,
    scale: float,
    window: int,
    softcap: float,
) -> None:
    tensors = ", ".join(map(c.tensor, (query_starts, context_lengths, block_table, cache)))
    c.require_no_fault(f"check_paging((Paging){{{tensors}}}, {c.rows(node)})")
    c.call(
        "paged_attention",
        "PagedAttention",
        attention=_attention(c, node, q, k, v, head_dim, scale, softcap),
        paging=f"{{{tensors}}}",
        block_offset=c.reserve_pages(BLOCK_SIZE * _cached_row_bytes(c, k, head_dim)),
        window=int(window),
    )


def _mm_encoder_attention(
    c: Emitter, node: Node, q: Node, k: Node, v: Node, cu_seqlens: Node, head_dim: int, scale: float
) -> None:
    c.require_no_fault(f"check_bounds({c.tensor(cu_seqlens)}, {c.rows(node)})")
    c.call(
        "mm_encoder_attention",
        "EncoderAttention",
        attention=_attention(c, node, q, k, v, head_dim, scale),
        bounds=c.tensor(cu_seqlens),
        scratch=c.scratch(node, _cached_row_bytes(c, k, head_dim)),
    )


def _attention(
    c: Emitter, node: Node, q: Node, k: Node, v: Node, head_dim: int, scale: float, cap: float = 0
) -> str:
    if head_dim > _MAX_HEAD_DIM:
        raise UnsupportedModelError(f"the cpu target takes heads up to {_MAX_HEAD_DIM} wide")
    return initializer(
        rows=c.rows(node),
        heads=width_of(q) // head_dim,
        kv_heads=width_of(k) // head_dim,
        head_dim=head_dim,
        out=c.result(node),
        q=c.view(q),
        k=c.view(k),
        v=c.view(v),
        scale=float(scale),
        softcap=float(cap),
    )


def _cached_row_bytes(c: Emitter, k: Node, head_dim: int) -> int:
    key_and_padded_value = 2 * head_dim + -head_dim % _LANES
    return width_of(k) // head_dim * key_and_padded_value * c.cache_element_bytes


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
        scratch=c.scratch(node, max(map(scratch_row_bytes, matrices))),
    )


LOWERINGS: dict[str, Callable[..., None]] = {
    "embedding": _embedding,
    "embedding_bag": _embedding_bag,
    "linear": _linear,
    "fused_moe": _fused_moe,
    "rms_norm": partial(_norm, centered=False),
    "layer_norm": partial(_norm, centered=True),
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
    "paged_attention": _paged_attention,
    "mm_encoder_attention": _mm_encoder_attention,
}
