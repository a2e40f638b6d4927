"""How the recurrent ops find their requests' state, and the convolution.

`state` has a table of [slots, ...] for each layer, which a lowering replaces. A request whose slot
is given as ~slot reads it and leaves it as it was.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from aotpack.targets.tpu.build.context import Cache, Context
from aotpack.targets.tpu.build.pages import NOWHERE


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
        write = jnp.where((slots >= 0) & (counts > 0), slots, NOWHERE)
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
