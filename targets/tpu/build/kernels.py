"""Calls the Pallas kernels that JAX ships, and says what each of them takes."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from aotpack.builder.lowering.weight_file import round_up
from aotpack.targets.tpu.build import attention
from aotpack.targets.tpu.build.attention import ENCODER_TILE, key_tiles, segment_starts
from aotpack.targets.tpu.build.matrices import LANES, precision_for
from aotpack.targets.tpu.build.packing import PackedMatrix

_PAGED_KEYS = 512
_PAGED_PAGES = 8
_PAGED_QUERIES = 32
_PAGED_VMEM_BYTES = 64 << 20  # half of what a v5e or a v6e has
_FEW_VISITS = 4
_SPLASH_VISITS = 1 << 15  # the kernel keeps 8 bytes for each, in 1 MiB of SMEM
_GROUPED_ROWS = 128
_GROUPED_OUTPUTS = 1024
_GROUPED_INPUT_BYTES = 2048  # so a tile of weights is 2 MiB, of the 16 that a kernel gets on a v5e


def takes_paged(
    head_dim: int, by_head: bool, chunk: int = 0, slopes: Any = None, sinks: Any = None
) -> bool:
    """The kernel picks a head out of a page by a strided load, which Mosaic has only for rows of
    128. A cache by head is bfloat16, so a key and its value are one row, and need no stride."""
    return (head_dim <= LANES or by_head) and not chunk and slopes is None and sinks is None


def paged_attention(
    q: Array, pages: Array, lengths: Array, table: Array, *rest: Array, **settings: Any
) -> Array:
    # In float32 the kernel takes four KV heads at a time, whose queries must fill eight sublanes.
    copies = 2 if q.dtype == jnp.float32 and q.shape[1] == pages.shape[2] // 2 > 4 else 1
    at_once = max(1, min(_PAGED_KEYS // pages.shape[1], _PAGED_PAGES, table.shape[1]))
    with jax.default_matmul_precision(precision_for(q.dtype)):
        result: Array = ragged_paged_attention(
            jnp.repeat(q, copies, axis=1),
            pages,
            lengths,
            table,
            *rest,
            **settings,
            num_kv_pages_per_block=at_once,
            num_queries_per_block=min(len(q), _PAGED_QUERIES),
            vmem_limit_bytes=_PAGED_VMEM_BYTES,
        )
    return result[:, ::copies]


def paged_attention_by_head(
    q: Array, pages: Array, lengths: Array, table: Array, *rest: Array, **settings: Any
) -> Array:
    """A call for each KV head, to which that head's part of a block is a page."""
    (rows, heads, width), kv_heads = q.shape, pages.shape[1]
    pages = pages.reshape(-1, *pages.shape[2:])

    def attend(head: Array, queries: Array) -> Array:
        return paged_attention(queries, pages, lengths, table * kv_heads + head, *rest, **settings)

    grouped = q.reshape(rows, kv_heads, -1, width).swapaxes(0, 1)
    results: Array = lax.map(lambda each: attend(*each), (jnp.arange(kv_heads), grouped))
    return results.swapaxes(0, 1).reshape(rows, heads, width)


@partial(jax.jit, static_argnames=("head_dim", "scale", "dtype", "window"))
def encoder_attention(
    q: Array,
    k: Array,
    v: Array,
    bounds: Array,
    head_dim: int,
    scale: float,
    dtype: Any,
    window: int = 0,
) -> Array:
    """Splash attention, told by `bounds` which tiles to visit. JAX's own way to a mask that
    changes from call to call takes memory for each pair of rows."""
    rows = len(q)
    tile = min(round_up(rows, LANES), ENCODER_TILE)
    tiles = -(-rows // tile)
    segments = segment_starts(bounds, tiles * tile)
    first, end = key_tiles(bounds, segments, tile, window)

    def by_head(x: Array) -> Array:
        heads = x.astype(dtype).reshape(rows, -1, head_dim).swapaxes(0, 1)
        return jnp.pad(heads, ((0, 0), (0, -rows % tile), (0, -head_dim % LANES)))

    def attend(visits: int) -> Array:
        """Each tile of queries visits at most so many tiles of keys."""
        if tiles * visits > _SPLASH_VISITS:
            plain: Array = attention.encoder_attention(
                q, k, v, bounds, head_dim, scale, dtype, window
            )
            return plain
        kernel, heads = _splash(first, end, visits, tile, window), map(by_head, (q * scale, k, v))
        with jax.default_matmul_precision(precision_for(dtype)):
            result: Array = kernel(*heads, splash.SegmentIds(segments, segments))
        return result[:, :rows, :head_dim].swapaxes(0, 1).reshape(rows, -1).astype(jnp.float32)

    # A visit that is skipped still costs a step of the kernel's grid, so short texts get few.
    most = min(tiles, 2 * -(-window // tile) + 1) if window else tiles
    if most <= 2 * _FEW_VISITS:
        result = attend(most)
    else:
        is_short = (end - first).max() <= _FEW_VISITS
        result = lax.cond(is_short, partial(attend, _FEW_VISITS), partial(attend, most))
    # A tile of padding visits no key, and divides by zero.
    return jnp.where(jnp.arange(rows)[:, None] < bounds.max(), result, 0)


def _splash(first: Array, end: Array, visits: int, tile: int, window: int) -> Any:
    visited, end = first[None, :, None] + jnp.arange(visits), end[None, :, None]
    mask = MaskInfo(
        data_next=jnp.minimum(visited, end - 1).clip(0),  # a tile named again is not fetched
        mask_next=None,
        block_mask=(visited < end).astype(jnp.int32),
        partial_mask_blocks=None,
        q_sequence=np.arange(len(first) * tile, dtype=np.int32) if window else None,
    )
    return splash.SplashAttentionKernel(
        mask,
        None,
        None,
        block_sizes=splash.BlockSizes(block_q=tile, block_kv=tile),
        mask_function=(lambda query, key: jnp.abs(query - key) < window) if window else None,
        mask_value=splash.DEFAULT_MASK_VALUE,
        is_mqa=False,
        save_residuals=False,
        attn_logits_soft_cap=None,
        residual_checkpoint_name=None,
        interpret=False,
    )


def takes_experts(matrices: PackedMatrix) -> bool:
    """The kernel has no scales. libtpu may store a matrix that is not of whole lanes transposed,
    and each step would then copy all experts."""
    return matrices.scales is None and not any(size % LANES for size in matrices.values.shape[1:])


def grouped_product(x: Array, matrices: Array, sizes: Array) -> Array:
    """The first `sizes[0]` rows of x meet the first matrix, and so on."""
    _, outputs, inputs = matrices.shape
    tiling = (
        _GROUPED_ROWS,
        min(inputs, _GROUPED_INPUT_BYTES // matrices.dtype.itemsize),
        min(outputs, _GROUPED_OUTPUTS),
    )
    padded = jnp.pad(x.astype(matrices.dtype), ((0, -len(x) % _GROUPED_ROWS), (0, 0)))
    with jax.default_matmul_precision(precision_for(matrices.dtype)):
        result: Array = gmm(padded, matrices, sizes, tiling=tiling, transpose_rhs=True)
    return result[: len(x)]
