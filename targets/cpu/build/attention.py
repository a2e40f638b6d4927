"""The lowerings of the two kinds of attention. native/page.h has the layout of their pages."""

from collections.abc import Mapping
from typing import Any

from torch.fx import Node

from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import PAGING, width_of
from aotpack.builder.lowering.weight_file import round_up
from aotpack.targets.cpu.build.emitter import Emitter
from aotpack.targets.cpu.build.smoothing import smoothing_factors

BLOCK_SIZE = 16
_LANES = 16
_MAX_HEAD_DIM = 512
_PARTS_A_ROW = 4  # the workspace has at least 16 rows, so one token's keys may be in 64 parts


def paged_attention(c: Emitter, node: Node, window: int, softcap: float, **op: Any) -> None:
    q, k, head_dim = op["q"], op["k"], op["head_dim"]
    tensors = ", ".join(c.tensor(op[name]) for name in PAGING)
    c.require_no_fault(f"check_paging((Paging){{{tensors}}}, {c.rows(node)})")
    part_bytes = 4 * (round_up(head_dim, _LANES) + 2 * _LANES)
    partials = _PARTS_A_ROW * width_of(q) // head_dim * part_bytes
    c.call(
        "paged_attention",
        "PagedAttention",
        attention=c.struct(
            **_shared_fields(c, node, op),
            softcap=softcap,
            partials=c.scratch(node, partials),
            partials_bytes=f"{partials} * f->rows",
        ),
        paging=f"{{{tensors}}}",
        block_offset=c.reserve_pages(BLOCK_SIZE * _cached_row_bytes(c, k, head_dim)),
        window=window,
    )


def mm_encoder_attention(c: Emitter, node: Node, cu_seqlens: Node, **op: Any) -> None:
    c.require_no_fault(f"check_bounds({c.tensor(cu_seqlens)}, {c.rows(node)})")
    c.call(
        "mm_encoder_attention",
        "EncoderAttention",
        attention=c.struct(**_shared_fields(c, node, op)),
        bounds=c.tensor(cu_seqlens),
        scratch=c.scratch(node, 2 * _cached_row_bytes(c, op["k"], op["head_dim"])),
    )


def _shared_fields(c: Emitter, node: Node, op: Mapping[str, Any]) -> dict[str, object]:
    """`op` has the arguments of either kind of attention, with or without rotary."""
    q, k, head_dim, table = op["q"], op["k"], op["head_dim"], op.get("rotary_table")
    if head_dim > _MAX_HEAD_DIM:
        raise UnsupportedModelError(f"the cpu target takes heads up to {_MAX_HEAD_DIM} wide")
    factors = None if c.cache_bits == 32 else smoothing_factors(q, k, head_dim, table)
    return {
        "rows": c.rows(node),
        "heads": width_of(q) // head_dim,
        "kv_heads": width_of(k) // head_dim,
        "out": c.result(node),
        **{name: op.get(name) for name in ("head_dim", "q", "k", "v", "scale", "rotary_table")},
        "rotary_pairs": table and width_of(table) // 2,
        "smoothing": factors and c.constant(c.weights.floats(factors)),
    }


def _cached_row_bytes(c: Emitter, k: Node, head_dim: int) -> int:
    scale_bytes = 0 if c.cache_bits == 32 else 4
    head_bytes = round_up(head_dim, _LANES) * c.cache_bits // 8 + scale_bytes
    return 2 * width_of(k) // head_dim * head_bytes
