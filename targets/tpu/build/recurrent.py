"""The recurrent ops, as plain loops over requests and their tokens.

`state` has a table of [slots, ...] for each layer, which a lowering replaces. A request whose slot
is given as ~slot reads it and leaves it as it was.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from aotpack.builder.ops import NORM_EPSILON
from aotpack.targets.tpu.build.context import Cache, Context

_NOWHERE = 2**31 - 1  # a write there is dropped


class Requests(NamedTuple):
    """Padding comes last, with no rows."""

    starts: Array
    counts: Array
    is_new: Array
    read: Array
    write: Array


def lowering(function: Callable[..., tuple[Array, Array]]) -> Callable[..., Array]:
    """Of a function that takes a table and the requests, and returns its result and the table."""

    def lower(c: Context, state: Cache, layer: int, **arguments: Any) -> Array:
        names = ("query_starts", "context_lengths", "state_slots")
        starts, lengths, slots = (arguments.pop(name)[:, 0] for name in names)
        counts = jnp.where(lengths > 0, jnp.diff(starts), 0)
        write = jnp.where((slots >= 0) & (counts > 0), slots, _NOWHERE)
        requests = Requests(
            starts[:-1], counts, counts == lengths, jnp.maximum(slots, ~slots), write
        )
        result, state[layer] = function(state[layer], requests, **arguments)
        return result

    return lower


@jax.jit
def convolve(table: Array, requests: Requests, x: Array, taps: Array) -> tuple[Array, Array]:
    past, rows = len(taps) - 1, jnp.arange(len(x))
    kept = jnp.where(requests.is_new[:, None, None], 0, table[requests.read])
    seen = jnp.concatenate([x, kept.reshape(-1, x.shape[1])])

    def row_of(request: Array, at: Array) -> Array:
        """`at` counts from the request's first row in this step."""
        index = jnp.where(at >= 0, requests.starts[request], len(x) + (request + 1) * past) + at
        return jnp.take(seen, index, axis=0, mode="clip")

    owners = ((rows[:, None] >= requests.starts[1:]) & (requests.counts[1:] > 0)).sum(axis=1)
    first = rows - requests.starts[owners] - past
    terms = [row_of(owners, first + index) * tap for index, tap in enumerate(taps)]
    last = row_of(jnp.arange(len(kept))[:, None], requests.counts[:, None] + jnp.arange(-past, 0))
    return sum(terms[1:], terms[0]), table.at[requests.write].set(last, mode="drop")


@partial(jax.jit, static_argnames="key_dim")
def ssd_recurrence(
    table: Array,
    requests: Requests,
    x: Array,
    steps: Array,
    rates: Array,
    key_dim: int,
    **op: Array,
) -> tuple[Array, Array]:
    heads, steps = len(rates), steps[..., None, None]
    x = x.reshape(len(x), heads, 1, -1)
    keys, queries = (_for_each_head(op[name], key_dim, heads) for name in ("keys", "queries"))

    def advance(memory: Array, row: Array) -> tuple[Array, Array]:
        decay = jnp.exp(steps[row] * rates[:, None, None])
        memory = memory * decay + keys[row] * (steps[row] * x[row])
        return memory, (queries[row] * memory).sum(axis=1)

    return _scan(table, requests, len(x), advance)


@partial(jax.jit, static_argnames="key_dim")
def gated_delta(
    table: Array, requests: Requests, v: Array, beta: Array, key_dim: int, **op: Array
) -> tuple[Array, Array]:
    heads = beta.shape[1]
    v = v.reshape(len(v), heads, -1)
    q, k = (_for_each_head(op[name], key_dim, heads) for name in "qk")
    q, k = (x * lax.rsqrt(jnp.square(x).sum(axis=2, keepdims=True) + NORM_EPSILON) for x in (q, k))

    def advance(memory: Array, row: Array) -> tuple[Array, Array]:
        memory = memory * jnp.exp(op["log_decay"][row])[:, None, None]
        delta = beta[row, :, None] * (v[row] - (k[row] * memory).sum(axis=1))
        memory = memory + k[row] * delta[:, None]
        return memory, (q[row] * memory).sum(axis=1) * key_dim**-0.5

    return _scan(table, requests, len(v), advance)


def _for_each_head(x: Array, width: int, heads: int) -> Array:
    """[rows, heads, width, 1], of an x that has `width` columns for each run of heads."""
    runs = x.reshape(len(x), -1, width, 1)
    return jnp.repeat(runs, heads // runs.shape[1], axis=1)


def _scan(
    table: Array, requests: Requests, rows: int, advance: Callable[..., tuple[Array, Array]]
) -> tuple[Array, Array]:
    """`advance` takes a state and a row, and gives the next state and the row's result."""

    def add_row(row: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
        memory, result = advance(carried[1], row)
        return carried[0].at[row].set(result), memory

    def add_request(request: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
        (results, table), start = carried, requests.starts[request]
        memory = jnp.where(requests.is_new[request], 0, table[requests.read[request]])
        end = start + requests.counts[request]
        results, memory = lax.fori_loop(start, end, add_row, (results, memory))
        return results, table.at[requests.write[request]].set(memory, mode="drop")

    zeros = jnp.zeros((rows, table.shape[1], table.shape[3]), jnp.float32)
    results, table = lax.fori_loop(0, (requests.counts > 0).sum(), add_request, (zeros, table))
    return results.reshape(rows, -1), table
