"""The lowerings of the two kinds of attention. native/page.h has the layout of their pages."""

from torch.fx import Node

from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import width_of
from aotpack.targets.cpu.build.emitter import Emitter, initializer
from aotpack.targets.cpu.build.smoothing import smoothing_factors

BLOCK_SIZE = 16
_LANES = 16
_MAX_HEAD_DIM = 512
_PARTS_A_ROW = 4  # the workspace has at least 16 rows, so one token's keys may be in 64 parts


def paged_attention(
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
    rotary_table: Node | None = None,
) -> None:
    tensors = ", ".join(map(c.tensor, (query_starts, context_lengths, block_table, cache)))
    c.require_no_fault(f"check_paging((Paging){{{tensors}}}, {c.rows(node)})")
    partials = _PARTS_A_ROW * width_of(q) // head_dim * (_padded(head_dim) + 2 * _LANES) * 4
    c.call(
        "paged_attention",
        "PagedAttention",
        attention=initializer(
            **_shared_fields(c, node, q, k, v, head_dim, scale, rotary_table),
            softcap=float(softcap),
            partials=c.scratch(node, partials),
            partials_bytes=f"{partials} * f->rows",
        ),
        paging=f"{{{tensors}}}",
        block_offset=c.reserve_pages(BLOCK_SIZE * _cached_row_bytes(c, k, head_dim)),
        window=int(window),
    )


def mm_encoder_attention(
    c: Emitter,
    node: Node,
    q: Node,
    k: Node,
    v: Node,
    cu_seqlens: Node,
    head_dim: int,
    scale: float,
    rotary_table: Node | None = None,
) -> None:
    c.require_no_fault(f"check_bounds({c.tensor(cu_seqlens)}, {c.rows(node)})")
    c.call(
        "mm_encoder_attention",
        "EncoderAttention",
        attention=initializer(**_shared_fields(c, node, q, k, v, head_dim, scale, rotary_table)),
        bounds=c.tensor(cu_seqlens),
        scratch=c.scratch(node, 2 * _cached_row_bytes(c, k, head_dim)),
    )


def _shared_fields(
    c: Emitter,
    node: Node,
    q: Node,
    k: Node,
    v: Node,
    head_dim: int,
    scale: float,
    table: Node | None,
) -> dict[str, object]:
    if head_dim > _MAX_HEAD_DIM:
        raise UnsupportedModelError(f"the cpu target takes heads up to {_MAX_HEAD_DIM} wide")
    factors = None if c.cache_bits == 32 else smoothing_factors(q, k, head_dim, table)
    return {
        "rows": c.rows(node),
        "heads": width_of(q) // head_dim,
        "kv_heads": width_of(k) // head_dim,
        "head_dim": head_dim,
        "out": c.result(node),
        "q": c.view(q),
        "k": c.view(k),
        "v": c.view(v),
        "scale": float(scale),
        "rotary_table": table and c.view(table),
        "rotary_pairs": table and width_of(table) // 2,
        "balance": factors and c.constant(c.weights.floats(factors)),
    }


def _padded(head_dim: int) -> int:
    return head_dim + -head_dim % _LANES


def _cached_row_bytes(c: Emitter, k: Node, head_dim: int) -> int:
    scale_bytes = 0 if c.cache_bits == 32 else 4
    return width_of(k) // head_dim * 2 * (_padded(head_dim) * c.cache_bits // 8 + scale_bytes)
