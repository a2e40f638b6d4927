"""Mixtures of experts."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from aotpack.targets.tpu.build.activations import ACTIVATIONS
from aotpack.targets.tpu.build.matrices import matmul
from aotpack.targets.tpu.build.packing import Packed
from aotpack.targets.tpu.build.primitives import nearest_places

_TILE_ROWS = 64


@partial(jax.jit, static_argnames=("experts", "kind", "form", "limit", "offset"))
def routed_experts(
    x: Array,
    ids: Array,
    shares: Array,
    up: Packed,
    up_bias: Array | None,
    down: Packed,
    down_bias: Array | None,
    experts: int,
    kind: str,
    form: str,
    limit: float,
    offset: float,
) -> Array:
    """A loop over tiles of rows that chose the same expert, so that no other expert is read."""
    rows, tile = len(x), min(len(x), _TILE_ROWS)
    is_choice = nearest_places(ids, experts) == jnp.arange(experts)[:, None, None]
    shares_by_expert = jnp.where(is_choice, shares, 0).sum(axis=2)  # [experts, rows]
    chosen_so_far = jnp.cumsum(is_choice.any(axis=2), axis=1, dtype=jnp.int32)
    tiles = -(-chosen_so_far[:, -1] // tile)
    ends = jnp.cumsum(tiles)

    def product(inputs: Array, matrices: Packed, biases: Array | None, expert: Array) -> Array:
        result: Array = matmul(inputs, jax.tree.map(lambda stack: stack[expert], matrices))
        return result if biases is None else result + biases.reshape(experts, -1)[expert]

    def add_tile(number: Array, result: Array) -> Array:
        expert = (ends <= number).sum()
        ranks = (number - ends[expert] + tiles[expert]) * tile + jnp.arange(tile)
        members = (chosen_so_far[expert] <= ranks[:, None]).sum(axis=1)  # `rows`, past the last
        inner = product(jnp.take(x, members, axis=0, mode="clip"), up, up_bias, expert)
        outputs = product(_activate(inner, kind, form, limit, offset), down, down_bias, expert)
        share = jnp.take(shares_by_expert[expert], members, mode="clip")[:, None]
        return result.at[members].add(outputs * share, mode="drop")

    zeros = jnp.zeros((rows, x.shape[1]), jnp.float32)
    return lax.fori_loop(0, ends[-1], add_tile, zeros)  # type: ignore[no-any-return]


def _activate(x: Array, kind: str, form: str, limit: float, offset: float) -> Array:
    if form != "gated":
        activated = ACTIVATIONS[kind](x)
        return jnp.square(activated) if form == "squared" else activated
    gate, up = jnp.split(x, 2, axis=1)
    if limit:
        gate, up = gate.clip(max=limit), up.clip(-limit, limit)
    return ACTIVATIONS[kind](gate) * (up + offset if offset else up)
