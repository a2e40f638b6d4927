"""Causal attention: the write to the paged cache, and the call of a kernel or of plain ops."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from aotpack.targets.tpu.build import kernels
from aotpack.targets.tpu.build.attention import plain_paged_attention
from aotpack.targets.tpu.build.context import Context, Kernels
from aotpack.targets.tpu.build.pages import block_shape, is_by_head, write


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
    (_, kv_heads), width, by_head = block_shape(pages), pages.shape[-1], is_by_head(pages)

    def padded(x: Array, count: int) -> Array:
        x = x.astype(context.dtype).reshape(rows, -1, head_dim)
        return jnp.pad(x, ((0, 0), (0, count - x.shape[1]), (0, width - head_dim)))

    def for_each_head(x: Array | None) -> Array | None:
        return None if x is None else jnp.pad(x, (0, kv_heads * ratio - heads))

    requests, used = (lengths > 0).sum(dtype=jnp.int32)[None], starts.max()
    starts = jnp.where(jnp.arange(len(starts)) <= requests, starts, used)
    pages = write(pages, padded(k, kv_heads), padded(v, kv_heads), starts, lengths, table)

    kernel: Callable[..., Array]
    is_allowed = context.kernels == Kernels.ALL if by_head else context.pallas
    if is_allowed and kernels.takes_paged(head_dim, by_head, chunk, slopes, sinks):
        kernel = kernels.paged_attention_by_head if by_head else kernels.paged_attention
    else:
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
