"""Mamba2's recurrence and the gated delta rule, as matrix products over chunks of tokens.

Both decay a state S, add outer(key, value) to it, and give query @ S. The delta rule first takes
from each value what S already holds for its key. See "Transformers are SSMs" (Dao and Gu, 2024)
and "Gated Delta Networks" (Yang, Kautz and Hatamizadeh, 2024).

In the subscripts, g is a group of heads that share keys and queries, h is a head in it, t and s are
tokens, k is a key's column, and v is a value's.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from aotpack.builder.ops import NORM_EPSILON
from aotpack.targets.tpu.build.matrices import contract
from aotpack.targets.tpu.build.recurrent import Requests

CHUNK = 64


class Tokens(NamedTuple):
    """A token of zeros leaves the state as it is."""

    queries: Array  # tgk
    keys: Array  # tgk
    values: Array  # tghv
    log_decay: Array  # tgh
    beta: Array | None  # tgh, for the delta rule


@partial(jax.jit, static_argnames="key_dim")
def ssd_recurrence(
    table: Array,
    requests: Requests,
    x: Array,
    steps: Array,
    keys: Array,
    queries: Array,
    rates: Array,
    key_dim: int,
) -> tuple[Array, Array]:
    queries, keys = (each.reshape(len(x), -1, key_dim) for each in (queries, keys))
    steps, log_decay = (each.reshape(*keys.shape[:2], -1) for each in (steps, steps * rates))
    values = x.reshape(*steps.shape, -1) * steps[..., None]
    return _scan(table, requests, Tokens(queries, keys, values, log_decay, None))


@partial(jax.jit, static_argnames="key_dim")
def gated_delta(
    table: Array,
    requests: Requests,
    v: Array,
    q: Array,
    k: Array,
    log_decay: Array,
    beta: Array,
    key_dim: int,
) -> tuple[Array, Array]:
    q, k = (x.reshape(len(v), -1, key_dim) for x in (q, k))
    q, k = (x * lax.rsqrt(jnp.square(x).sum(axis=2, keepdims=True) + NORM_EPSILON) for x in (q, k))
    log_decay, beta = (x.reshape(*k.shape[:2], -1) for x in (log_decay, beta))
    values = v.reshape(*beta.shape, -1)
    return _scan(table, requests, Tokens(q * key_dim**-0.5, k, values, log_decay, beta))


def _scan(table: Array, requests: Requests, tokens: Tokens) -> tuple[Array, Array]:
    """One request at a time, so that no other slot of the table is read."""
    rows, groups, heads, width = tokens.values.shape
    chunk = min(rows, CHUNK)
    # With a spare chunk, so that a slice may begin at any row.
    tokens = jax.tree.map(lambda x: jnp.concatenate([x, jnp.zeros_like(x[:chunk])]), tokens)

    def add_request(request: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
        (results, table), count = carried, requests.counts[request]

        def add_chunk(
            size: int, number: Array, carried: tuple[Array, Array]
        ) -> tuple[Array, Array]:
            (results, memory), row = carried, requests.starts[request] + number * size
            is_own = number * size + jnp.arange(size) < count

            def own(x: Array) -> Array:
                return jnp.where(is_own, lax.dynamic_slice_in_dim(x, row, size).T, 0).T

            # Rows past the request's last get zeros, which the next request overwrites.
            result, memory = _advance(memory, jax.tree.map(own, tokens))
            return lax.dynamic_update_slice_in_dim(results, result, row, axis=0), memory

        memory = jnp.where(requests.is_new[request], 0, table[requests.read[request]])
        carried = results, memory.reshape(groups, heads, -1, width)
        # A request that decodes does not pay for a whole chunk.
        for size, chunks in ((1, count == 1), (chunk, (count > 1) * -(-count // chunk))):
            carried = lax.fori_loop(0, chunks.astype(jnp.int32), partial(add_chunk, size), carried)
        results, memory = carried[0], carried[1].reshape(memory.shape)
        return results, table.at[requests.write[request]].set(memory, mode="drop")

    start = jnp.zeros_like(tokens.values), table
    results, table = lax.fori_loop(0, (requests.counts > 0).sum(), add_request, start)
    return results[:rows].reshape(rows, -1), table


def _advance(memory: Array, chunk: Tokens) -> tuple[Array, Array]:
    """The chunk's results, as tghv, and the state after it, as ghkv."""
    log_decay, values = jnp.moveaxis(chunk.log_decay, 0, 2), jnp.moveaxis(chunk.values, 0, 2)
    since_start = jnp.exp(jnp.cumsum(log_decay, axis=2))[..., None]
    # What is left at t of what s added. A difference of two running sums would lose digits.
    steps_between = jnp.tril(jnp.repeat(log_decay[..., None], len(chunk.keys), axis=3), -1)
    decay = jnp.tril(jnp.exp(jnp.cumsum(steps_between, axis=2)))

    def from_memory(probes: Array) -> Array:
        return contract("tgk,ghkv->ghtv", probes, memory) * since_start

    def overlaps(probes: Array) -> Array:
        return contract("tgk,sgk->gts", probes, chunk.keys)[:, None] * decay

    if chunk.beta is not None:
        # Each token's correction depends on those before it, which is a triangular system.
        beta = jnp.moveaxis(chunk.beta, 0, 2)[..., None]
        inverse = _invert_unit_triangle(beta * overlaps(chunk.keys))
        values = _product(inverse, beta * (values - from_memory(chunk.keys)))
    results = from_memory(chunk.queries) + _product(overlaps(chunk.queries), values)
    added = contract("sgk,ghsv->ghkv", chunk.keys, values * decay[:, :, -1, :, None])
    return jnp.moveaxis(results, 2, 0), memory * since_start[:, :, -1:] + added


def _invert_unit_triangle(lower: Array) -> Array:
    """The inverse of the identity plus what `lower` has below its diagonal.

    It joins the inverses of neighbouring blocks on the diagonal, and so doubles their size each
    time. XLA's own solver goes a row at a time.
    """
    size = lower.shape[-1]
    inverse = jnp.broadcast_to(jnp.eye(size), lower.shape)
    for level in range((size - 1).bit_length()):
        blocks = jnp.arange(size) >> level
        is_between = (blocks[:, None] == blocks + 1) & (blocks % 2 == 0)
        inverse -= _product(inverse, _product(jnp.where(is_between, lower, 0), inverse))
    return inverse


def _product(left: Array, right: Array) -> Array:
    return contract("ghts,ghsv->ghtv", left, right)
