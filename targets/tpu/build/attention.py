"""Attention in plain StableHLO. It visits only the tiles of scores that matter, one at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from aotpack.targets.tpu.build.matrices import contract

_ENCODER_TILE = 512
_PAGED_QUERIES = 32
_PAGED_KEYS = 128
_MASKED = -1e30

# A tile's number gives its keys and values, [keys, KV heads, width], and which query sees which.
Fetch = Callable[[Array], tuple[Array, Array, Array]]


def _attend(
    q: Array, fetch: Fetch, first: Array, end: Array, scale: float, softcap: float
) -> Array:
    """An online softmax over tiles of keys. `q` is [rows, KV heads, heads for each, width]."""

    def add_tile(number: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        row_max, total, output = state
        k, v, visible = fetch(number)
        scores = contract("hgtd,shd->hgts", queries, k) * scale
        if softcap:
            scores = jnp.tanh(scores / softcap) * softcap
        scores = jnp.where(visible, scores, _MASKED)
        new_max = jnp.maximum(row_max, scores.max(axis=-1, keepdims=True))
        weights, rescale = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
        # What no query sees may be stale, even NaN, which a weight of zero would not hide.
        v = jnp.where(visible.any(axis=0)[:, None, None], v, 0)
        return (
            new_max,
            total * rescale + weights.sum(axis=-1, keepdims=True),
            output * rescale + contract("hgts,shd->hgtd", weights, v),
        )

    queries = q.transpose(1, 2, 0, 3)
    zeros = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
    start = (zeros + _MASKED, zeros, jnp.zeros(queries.shape, jnp.float32))
    _, total, output = lax.fori_loop(first, end, add_tile, start)
    return (output / total).transpose(2, 0, 1, 3)  # type: ignore[no-any-return]


@partial(jax.jit, static_argnames=("head_dim", "scale", "dtype"))
def encoder_attention(
    q: Array, k: Array, v: Array, bounds: Array, head_dim: int, scale: float, dtype: Any
) -> Array:
    """`bounds` may end in zeros. The rows past the last bound are padding."""
    rows, tile = len(q), min(len(q), _ENCODER_TILE)
    kv_heads, used = k.shape[1] // head_dim, bounds.max()

    def tiled(x: Array, *heads: int) -> Array:
        padded = jnp.pad(x.astype(dtype), ((0, -rows % tile), (0, 0)))
        return padded.reshape(-1, tile, *heads, head_dim)

    q = tiled(q, kv_heads, q.shape[1] // k.shape[1])
    k, v = tiled(k, kv_heads), tiled(v, kv_heads)
    # Each row's segment, known by the row that it starts at.
    marks = jnp.zeros(len(q) * tile, jnp.int32).at[bounds].set(bounds, mode="drop")
    segments = lax.cummax(marks).reshape(-1, tile)

    def add_queries(number: Array, result: Array) -> Array:
        def fetch(other: Array) -> tuple[Array, Array, Array]:
            return k[other], v[other], segments[number][:, None] == segments[other]

        end = jnp.where(bounds >= (number + 1) * tile, bounds, used).min()
        first = segments[number, 0] // tile
        return result.at[number].set(_attend(q[number], fetch, first, -(-end // tile), scale, 0))

    result = lax.fori_loop(0, -(-used // tile), add_queries, jnp.zeros(q.shape, jnp.float32))
    return result.reshape(len(q) * tile, -1)[:rows]  # type: ignore[no-any-return]


def plain_paged_attention(
    q: Array,
    pages: Array,
    lengths: Array,
    table: Array,
    starts: Array,
    requests: Array,
    *,
    sm_scale: float,
    sliding_window: int | None,
    soft_cap: float | None,
) -> Array:
    """Takes what the Pallas kernel takes, except that `pages` may hold the bits of q's type."""
    rows, heads, width = q.shape
    _, block_size, slots, _ = pages.shape
    tile, blocks = min(rows, _PAGED_QUERIES), max(1, _PAGED_KEYS // block_size)
    keys = blocks * block_size
    # With a spare tile, so that a slice may begin at any row.
    q = jnp.pad(q, ((0, tile), (0, 0), (0, 0))).reshape(rows + tile, slots // 2, -1, width)

    def add_request(request: Array, result: Array) -> Array:
        first_row, end_row, length = starts[request], starts[request + 1], lengths[request]

        def add_queries(number: Array, result: Array) -> Array:
            row = first_row + number * tile
            # Rows past the request's last get a result too, which the next request overwrites.
            at = jnp.minimum(row + jnp.arange(tile) + length - end_row, length - 1)

            def fetch(other: Array) -> tuple[Array, Array, Array]:
                numbers = jnp.take(table[request], other * blocks + jnp.arange(blocks), mode="clip")
                found = pages.at[numbers].get(mode="promise_in_bounds")
                pairs = lax.bitcast_convert_type(found, q.dtype).reshape(keys, -1, 2, width)
                distance = at[:, None] - (other * keys + jnp.arange(keys))
                visible = (distance >= 0) & (distance < (sliding_window or length))
                return pairs[:, :, 0], pairs[:, :, 1], visible

            first = jnp.maximum(at[0] + 1 - (sliding_window or length), 0) // keys
            queries = lax.dynamic_slice_in_dim(q, row, tile)
            output = _attend(queries, fetch, first, at[-1] // keys + 1, sm_scale, soft_cap or 0)
            return lax.dynamic_update_slice_in_dim(result, output, row, axis=0)

        tiles = -(-(end_row - first_row) // tile)
        return lax.fori_loop(0, tiles, add_queries, result)  # type: ignore[no-any-return]

    result = lax.fori_loop(0, requests[0], add_request, jnp.zeros(q.shape, jnp.float32))
    return result[:rows].reshape(rows, heads, width).astype(q.dtype)  # type: ignore[no-any-return]
