"""Attention in plain StableHLO. It visits only the tiles of scores that matter, one at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from aotpack.targets.tpu.build.matrices import contract
from aotpack.targets.tpu.build.pages import block_shape, is_by_head

ENCODER_TILE = 512
_PAGED_QUERIES = 32
_PAGED_KEYS = 128
_MASKED = -1e30


class KeyTile(NamedTuple):
    keys: Array  # [keys, KV heads, width]
    values: Array
    visible: Array  # [queries, keys]
    bias: Array | None  # [heads, queries, keys]


def _attend(
    q: Array,
    fetch: Callable[[Array], KeyTile],
    first: Array,
    end: Array,
    scale: float,
    softcap: float = 0,
    sinks: Array | None = None,
) -> Array:
    """An online softmax over tiles of keys. `q` is [rows, KV heads, heads for each, width]."""

    def add_tile(number: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        row_max, total, output = state
        k, v, visible, bias = fetch(number)
        scores = contract("hgtd,shd->hgts", queries, k) * scale
        if softcap:
            scores = jnp.tanh(scores / softcap) * softcap
        if bias is not None:
            scores += bias.reshape(scores.shape)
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
    row_max, total = zeros + _MASKED, zeros
    if sinks is not None:  # as if that key had come first
        row_max, total = zeros + sinks.reshape(*queries.shape[:2], 1, 1), zeros + 1
    start = (row_max, total, jnp.zeros(queries.shape, jnp.float32))
    _, total, output = lax.fori_loop(first, end, add_tile, start)
    return (output / total).transpose(2, 0, 1, 3)  # type: ignore[no-any-return]


def segment_starts(bounds: Array, rows: int) -> Array:
    """For each row, the row that its text or image starts at."""
    return lax.cummax(jnp.zeros(rows, jnp.int32).at[bounds].set(bounds, mode="drop"))


def key_tiles(bounds: Array, segments: Array, tile: int, window: int) -> tuple[Array, Array]:
    """For each tile of queries, the first tile of keys that it sees, and the one after the last."""
    starts, used = jnp.arange(0, len(segments), tile), bounds.max()
    first = segments[::tile]
    end = jnp.where(bounds >= starts[:, None] + tile, bounds, used).min(axis=1)
    if window:
        first = jnp.maximum(first, starts - (window - 1))
        end = jnp.minimum(end, starts + tile + (window - 1))
    return first // tile, jnp.where(starts < used, -(-end // tile), 0)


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
    bias: Array | None = None,
) -> Array:
    """`bounds` may end in zeros. The rows past the last bound are padding."""
    rows, tile = len(q), min(len(q), ENCODER_TILE)
    kv_heads, used = k.shape[1] // head_dim, bounds.max()

    def tiled(x: Array, *heads: int) -> Array:
        padded = jnp.pad(x.astype(dtype), ((0, -rows % tile), (0, 0)))
        return padded.reshape(-1, tile, *heads, head_dim)

    q = tiled(q, kv_heads, q.shape[1] // k.shape[1])
    k, v = tiled(k, kv_heads), tiled(v, kv_heads)
    segments = segment_starts(bounds, len(q) * tile)
    first, end = key_tiles(bounds, segments, tile, window)
    segments = segments.reshape(-1, tile)

    def add_queries(number: Array, result: Array) -> Array:
        def fetch(other: Array) -> KeyTile:
            visible = segments[number][:, None] == segments[other]
            ahead = (other - number) * tile + jnp.arange(tile) - jnp.arange(tile)[:, None]
            if window:
                visible &= jnp.abs(ahead) < window
            if bias is None:
                return KeyTile(k[other], v[other], visible, None)
            added = jnp.take(bias, ahead + bias.shape[1] // 2, axis=1, mode="clip")
            return KeyTile(k[other], v[other], visible, added)

        return result.at[number].set(_attend(q[number], fetch, first[number], end[number], scale))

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
    chunk: int,
    slopes: Array | None,
    sinks: Array | None,
) -> Array:
    """Takes what the Pallas kernel takes, and what it lacks. `pages` may hold the bits of q's
    type."""
    rows, heads, width = q.shape
    block_size, kv_heads = block_shape(pages)
    tile, blocks = min(rows, _PAGED_QUERIES), max(1, _PAGED_KEYS // block_size)
    keys = blocks * block_size
    # With a spare tile, so that a slice may begin at any row.
    q = jnp.pad(q, ((0, tile), (0, 0), (0, 0))).reshape(rows + tile, kv_heads, -1, width)

    def add_request(request: Array, result: Array) -> Array:
        first_row, end_row, length = starts[request], starts[request + 1], lengths[request]

        def add_queries(number: Array, result: Array) -> Array:
            row = first_row + number * tile
            # Rows past the request's last get a result too, which the next request overwrites.
            at = jnp.minimum(row + jnp.arange(tile) + length - end_row, length - 1)
            earliest = jnp.maximum(at + 1 - (sliding_window or length), 0)
            if chunk:
                earliest = jnp.maximum(earliest, at // chunk * chunk)

            def fetch(other: Array) -> KeyTile:
                numbers = jnp.take(table[request], other * blocks + jnp.arange(blocks), mode="clip")
                found = pages.at[numbers].get(mode="promise_in_bounds")
                found = found.swapaxes(1, 2) if is_by_head(pages) else found
                pairs = lax.bitcast_convert_type(found, q.dtype).reshape(keys, -1, 2, width)
                seen = other * keys + jnp.arange(keys)
                visible = (earliest[:, None] <= seen) & (seen <= at[:, None])
                bias = None if slopes is None else slopes[:, None, None] * (seen - at[:, None])
                return KeyTile(pairs[:, :, 0], pairs[:, :, 1], visible, bias)

            first, end = earliest[0] // keys, at[-1] // keys + 1
            queries = lax.dynamic_slice_in_dim(q, row, tile)
            output = _attend(queries, fetch, first, end, sm_scale, soft_cap or 0, sinks)
            return lax.dynamic_update_slice_in_dim(result, output, row, axis=0)

        tiles = -(-(end_row - first_row) // tile)
        return lax.fori_loop(0, tiles, add_queries, result)  # type: ignore[no-any-return]

    result = lax.fori_loop(0, requests[0], add_request, jnp.zeros(q.shape, jnp.float32))
    return result[:rows].reshape(rows, heads, width).astype(q.dtype)  # type: ignore[no-any-return]
