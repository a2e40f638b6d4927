"""The paged cache: its shape, the write to it, and the call of an attention kernel on it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from aotpack.targets.tpu.build.attention import plain_paged_attention
from aotpack.targets.tpu.build.context import Context

_LANES = 128
_KERNEL_KEYS = 512
_KERNEL_PAGES = 8
_KERNEL_QUERIES = 32
_KERNEL_VMEM_BYTES = 64 << 20  # half of what a v5e or a v6e has
_NOWHERE = 2**31 - 1  # a write there is dropped, whereas -1 would be the last block


def padded_heads(kv_heads: int, head_dim: int) -> tuple[int, int]:
    """The nearest that the kernel takes: 1, 2, 4 or a multiple of 8 heads, of whole lanes."""
    heads = next((count for count in (1, 2, 4) if count >= kv_heads), kv_heads + -kv_heads % 8)
    return heads, head_dim + -head_dim % _LANES


def kernel_takes(head_dim: int, chunk: int = 0, slopes: Any = None, sinks: Any = None) -> bool:
    """Mosaic cannot compile the kernel for wider heads, and padding cannot narrow them."""
    return head_dim <= _LANES and not chunk and slopes is None and sinks is None


@partial(jax.jit, static_argnames=("context", "head_dim", "scale", "window", "softcap", "chunk"))
def attend_paged(
    q: Array,
    k: Array,
    v: Array,
    pages: Array,
    starts: Array,
    lengths: Array,
    table: Array,
    *,
    context: Context,
    head_dim: int,
    scale: float,
    window: int,
    softcap: float,
    chunk: int = 0,
    slopes: Array | None = None,
    sinks: Array | None = None,
) -> tuple[Array, Array]:
    """Returns the result and the updated pages. `starts` and `lengths` may end in zeros."""
    rows, heads, ratio = len(q), q.shape[1] // head_dim, q.shape[1] // k.shape[1]
    kv_heads, width = pages.shape[2] // 2, pages.shape[3]

    def padded(x: Array, count: int) -> Array:
        x = x.astype(context.dtype).reshape(rows, -1, head_dim)
        return jnp.pad(x, ((0, 0), (0, count - x.shape[1]), (0, width - head_dim)))

    def for_each_head(x: Array | None) -> Array | None:
        return None if x is None else jnp.pad(x, (0, kv_heads * ratio - heads))

    requests, used = (lengths > 0).sum(dtype=jnp.int32)[None], starts.max()
    starts = jnp.where(jnp.arange(len(starts)) <= requests, starts, used)
    pairs = jnp.stack([padded(k, kv_heads), padded(v, kv_heads)], axis=2).reshape(rows, -1, width)
    pages = _write(pages, lax.bitcast_convert_type(pairs, pages.dtype), starts, lengths, table)

    kernel: Callable[..., Array] = _pallas_attention
    if not (context.pallas and kernel_takes(head_dim, chunk, slopes, sinks)):
        slopes, sinks = for_each_head(slopes), for_each_head(sinks)
        kernel = partial(plain_paged_attention, chunk=chunk, slopes=slopes, sinks=sinks)
    result = kernel(
        padded(q, kv_heads * ratio),
        pages,
        lengths,
        table,
        starts,
        requests,
        sm_scale=float(scale),
        sliding_window=int(window) or None,
        soft_cap=float(softcap) or None,
    )
    result = result[:, :heads, :head_dim].reshape(rows, -1).astype(jnp.float32)
    return jnp.where(jnp.arange(rows)[:, None] < used, result, 0), pages


def _write(pages: Array, pairs: Array, starts: Array, lengths: Array, table: Array) -> Array:
    rows, block_size = jnp.arange(len(pairs)), pages.shape[1]
    request = (rows[:, None] >= starts[1:-1]).sum(axis=1)
    at = lengths[request] - starts[request + 1] + rows
    block = jnp.where(rows < starts[-1], table[request, at // block_size], _NOWHERE)
    return pages.at[block, at % block_size].set(pairs, mode="drop")


def _pallas_attention(
    q: Array, pages: Array, lengths: Array, table: Array, *rest: Array, **settings: Any
) -> Array:
    # In float32 the kernel takes four KV heads at a time, whose queries must fill eight sublanes.
    copies = 2 if q.dtype == jnp.float32 and q.shape[1] == pages.shape[2] // 2 > 4 else 1
    at_once = max(1, min(_KERNEL_KEYS // pages.shape[1], _KERNEL_PAGES, table.shape[1]))
    with jax.default_matmul_precision("highest" if q.dtype == jnp.float32 else "default"):
        result: Array = ragged_paged_attention(
            jnp.repeat(q, copies, axis=1),
            pages,
            lengths,
            table,
            *rest,
            **settings,
            num_kv_pages_per_block=at_once,
            num_queries_per_block=min(len(q), _KERNEL_QUERIES),
            vmem_limit_bytes=_KERNEL_VMEM_BYTES,
        )
    return result[:, ::copies]
