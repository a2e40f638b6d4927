"""The lowerings of the two kinds of attention. native/page.h has the layout of their pages."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch.fx import Node

from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import PAGING, op_name, weight_of, width_of
from aotpack.builder.lowering.weight_file import round_up
from aotpack.builder.ops import ENCODER_ATTENTIONS, PAGED_ATTENTIONS
from aotpack.builder.quantization.formats import FLOAT_FORMATS
from aotpack.builder.weights import Matrix
from aotpack.targets.cpu.build.emitter import CachedLayer, Emitter
from aotpack.targets.cpu.build.smoothing import smoothing_factors

BLOCK_SIZE = 16
_LANES = 16
MAX_HEAD_DIM = 576  # a latent of 512, and 64 rotated columns
_PARTS_A_ROW = 4  # the workspace has at least 16 rows, so one token's keys may be in 64 parts


def _paged_attention(c: Emitter, node: Node, window: int, softcap: float, **op: Any) -> None:
    q, k, head_dim = op["q"], op["k"], op["head_dim"]
    tensors = ", ".join(c.tensor(op[name]) for name in PAGING)
    c.require_no_fault(f"check_paging((Paging){{{tensors}}}, {c.rows(node)})")
    if lookahead := op.get("lookahead"):
        bounds = c.tensor(op["query_starts"])
        c.require_no_fault(f"check_lookahead({c.tensor(lookahead)}, {bounds})")
    contents = _cached_contents(op)
    is_cached = contents in c.cached_layers
    if not is_cached:
        size = BLOCK_SIZE * _cached_row_bytes(c, k, head_dim)
        offset = c.reserve_pages(size, op["block_table"].name)
        c.cached_layers[contents] = CachedLayer(offset, _smoothing(c, op))
    layer = c.cached_layers[contents]
    part_bytes = 4 * (round_up(head_dim, _LANES) + 2 * _LANES)
    partials = _PARTS_A_ROW * width_of(q) // head_dim * part_bytes
    c.call(
        "paged_attention",
        "PagedAttention",
        attention=c.struct(
            **_shared_fields(c, node, op),
            softcap=softcap,
            smoothing=layer.smoothing,
            slopes=op.get("slopes"),
            sinks=op.get("sinks"),
            is_cached=is_cached,
            partials=c.scratch(node, partials),
            partials_bytes=f"{partials} * f->rows",
        ),
        paging=f"{{{tensors}}}",
        block_offset=layer.block_offset,
        window=window,
        chunk=op.get("chunk"),
        lookahead=lookahead,
    )


def _cached_contents(op: Mapping[str, Any]) -> Hashable:
    """Equal for layers that would cache the same keys and values, whichever of them fused its
    rotary embedding. The later ones then read the first one's pages."""
    k, table, head_dim = op["k"], op.get("rotary_table"), op["head_dim"]
    if not table and op_name(k) == "apply_rotary_emb" and k.kwargs["head_dim"] == head_dim:
        k, table = k.kwargs["x"], k.kwargs["table"]
    return k, table, op["v"], head_dim, *(op[name] for name in PAGING)


def _encoder_attention(
    c: Emitter, node: Node, cu_seqlens: Node, bias: Node | None = None, **op: Any
) -> None:
    c.require_no_fault(f"check_bounds({c.tensor(cu_seqlens)}, {c.rows(node)})")
    c.call(
        "mm_encoder_attention",
        "EncoderAttention",
        attention=c.struct(
            **_shared_fields(c, node, op),
            smoothing=_smoothing(c, op),
            position_bias=bias,
            reach=bias and weight_of(bias).shape[1] // 2,
        ),
        bounds=c.tensor(cu_seqlens),
        window=op.get("window"),
        scratch=c.scratch(node, 2 * _cached_row_bytes(c, op["k"], op["head_dim"])),
        in_bytes=c.program == "vision" and not (bias or op.get("window")) and _has_integers(node),
    )


def _has_integers(node: Node) -> bool:
    """Whether the graph's layers round to 8 bits already, which loses more than attention will."""
    weights = (weight_of(x) for x in node.graph.find_nodes(op="get_attr"))
    return any(isinstance(x, Matrix) and x.format not in FLOAT_FORMATS for x in weights)


def _shared_fields(c: Emitter, node: Node, op: Mapping[str, Any]) -> dict[str, object]:
    """`op` has the arguments of either kind of attention, with or without rotary."""
    q, k, head_dim, table = op["q"], op["k"], op["head_dim"], op.get("rotary_table")
    if head_dim > MAX_HEAD_DIM:
        raise UnsupportedModelError(f"the cpu target takes heads up to {MAX_HEAD_DIM} wide")
    return {
        "rows": c.rows(node),
        "heads": width_of(q) // head_dim,
        "kv_heads": width_of(k) // head_dim,
        "out": c.result(node),
        **{name: op.get(name) for name in ("head_dim", "q", "k", "v", "scale", "rotary_table")},
        "rotary_pairs": table and width_of(table) // 2,
    }


def _smoothing(c: Emitter, op: Mapping[str, Any]) -> str | None:
    if c.cache_bits == 32:
        return None
    factors = smoothing_factors(op["q"], op["k"], op["head_dim"], op.get("rotary_table"))
    return c.constant(c.weights.floats(factors)) if factors else None


def _cached_row_bytes(c: Emitter, k: Node, head_dim: int) -> int:
    scale_bytes = 0 if c.cache_bits == 32 else 4
    head_bytes = round_up(head_dim, _LANES) * c.cache_bits // 8 + scale_bytes
    return 2 * width_of(k) // head_dim * head_bytes


LOWERINGS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(PAGED_ATTENTIONS, _paged_attention),
    **dict.fromkeys(ENCODER_ATTENTIONS, _encoder_attention),
}
