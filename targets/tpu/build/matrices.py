"""The ops that read a matrix of weights."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from aotpack.targets.tpu.build.packing import Packed

_LANES = 128
_EXPERT_ROWS = 64


def contract(subscripts: str, left: Array, right: Array) -> Array:
    """In the type of `right`, summed in float32. Unless told, a TPU rounds float32 operands."""
    precision = lax.Precision.HIGHEST if right.dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts,
        left.astype(right.dtype),
        right,
        precision=precision,
        preferred_element_type=jnp.float32,
    )


@jax.jit
def matmul(x: Array, weight: Packed) -> Array:
    if weight.scales is None:
        return contract("ti,oi->to", x, weight.values)
    groups, group, _ = weight.values.shape
    x = jnp.pad(x, ((0, 0), (0, groups * group - x.shape[1]))).reshape(-1, groups, group)
    return contract("tgi,gio->to", x, weight.values.astype(jnp.bfloat16) * weight.scales[:, None])


def rows_of(weight: Packed, ids: Array) -> Array:
    """Quantized rows come padded to whole groups."""
    if weight.scales is None:
        return jnp.take(weight.values, ids, axis=0, mode="clip").astype(jnp.float32)
    outputs = weight.values.shape[-1]
    lanes = min(_LANES, outputs)

    # A row lies across the last axis, and to gather from that libtpu would transpose the table.
    def row(index: Array) -> Array:
        start = jnp.minimum(index // lanes * lanes, outputs - lanes)
        levels, scales = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, start, lanes, -1), weight
        )
        scaled = levels.astype(jnp.float32) * scales[:, None].astype(jnp.float32)
        return jnp.where(jnp.arange(lanes) == index - start, scaled, 0).sum(axis=-1)

    return lax.map(row, ids).reshape(len(ids), -1)  # type: ignore[no-any-return]


@partial(jax.jit, static_argnames=("top_k", "normalize", "activate"))
def fused_moe(
    x: Array,
    router_logits: Array,
    gate_up: Packed,
    down: Packed,
    top_k: int,
    normalize: bool,
    activate: Callable[[Array], Array],
) -> Array:
    """A loop over tiles of rows that chose the same expert, so that no other expert is read."""
    shares = jax.nn.softmax(router_logits, axis=-1)
    chosen = _largest(shares, top_k)
    if normalize:
        shares /= jnp.where(chosen, shares, 0).sum(axis=-1, keepdims=True)
    rows, tile = len(x), min(len(x), _EXPERT_ROWS)
    chosen_so_far = jnp.cumsum(chosen.T, axis=1, dtype=jnp.int32)
    tiles = -(-chosen_so_far[:, -1] // tile)
    ends = jnp.cumsum(tiles)

    def add_tile(number: Array, result: Array) -> Array:
        expert = (ends <= number).sum()
        ranks = (number - ends[expert] + tiles[expert]) * tile + jnp.arange(tile)
        members = (chosen_so_far[expert] <= ranks[:, None]).sum(axis=1)  # `rows`, past the last
        first, second = jax.tree.map(lambda stack: stack[expert], (gate_up, down))
        gate, up = jnp.split(matmul(jnp.take(x, members, axis=0, mode="clip"), first), 2, axis=1)
        share = jnp.take(shares.T[expert], members, mode="clip")[:, None]
        return result.at[members].add(matmul(activate(gate) * up, second) * share, mode="drop")

    zeros = jnp.zeros((rows, x.shape[1]), jnp.float32)
    return lax.fori_loop(0, ends[-1], add_tile, zeros)  # type: ignore[no-any-return]


def _largest(values: Array, count: int) -> Array:
    """A mask of each row's `count` largest. It needs no sort, and no op from outside StableHLO."""
    chosen = jnp.zeros(values.shape, bool)
    for _ in range(count):
        best = jnp.where(chosen, -1, values).argmax(axis=-1, keepdims=True)
        chosen |= jnp.arange(values.shape[-1]) == best
    return chosen
