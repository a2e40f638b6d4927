"""Mixtures of experts. No expert is read unless a row chose it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from aotpack.targets.tpu.build import kernels
from aotpack.targets.tpu.build.activations import ACTIVATIONS
from aotpack.targets.tpu.build.context import Context, Kernels
from aotpack.targets.tpu.build.matrices import matmul
from aotpack.targets.tpu.build.packing import PackedMatrix
from aotpack.targets.tpu.build.primitives import nearest_places

_TILE_ROWS = 64


@dataclass(frozen=True)
class Experts:
    up: PackedMatrix
    up_bias: Array | None
    down: PackedMatrix
    down_bias: Array | None
    count: int
    activate: Callable[[Array], Array]

    def apply(self, x: Array, product: Callable[..., Array], chosen: Array) -> Array:
        """`chosen` is each row's expert, or that of all, and `product` multiplies by its matrix."""

        def linear(inputs: Array, matrices: PackedMatrix, biases: Array | None) -> Array:
            result = product(inputs, matrices)
            return result if biases is None else result + biases.reshape(self.count, -1)[chosen]

        return linear(self.activate(linear(x, self.up, self.up_bias)), self.down, self.down_bias)


@partial(jax.jit, static_argnames=("context", "experts", "kind", "form", "limit", "offset"))
def routed_experts(
    context: Context,
    x: Array,
    ids: Array,
    shares: Array,
    up: PackedMatrix,
    up_bias: Array | None,
    down: PackedMatrix,
    down_bias: Array | None,
    experts: int,
    kind: str,
    form: str,
    limit: float,
    offset: float,
) -> Array:
    activate = partial(_activate, kind=kind, form=form, limit=limit, offset=offset)
    has_kernel = context.kernels == Kernels.ALL and all(map(kernels.takes_experts, (up, down)))
    blend = _blend_sorted if has_kernel else _blend_in_tiles
    weights = Experts(up, up_bias, down, down_bias, experts, activate)
    return blend(x, nearest_places(ids, experts), shares, weights)


def _blend_sorted(x: Array, ids: Array, shares: Array, experts: Experts) -> Array:
    """A row for each choice, sorted by expert, as the kernel of grouped products takes them."""
    choices = ids.ravel()
    order = jnp.argsort(choices)
    sizes = (choices == jnp.arange(experts.count)[:, None]).sum(axis=1, dtype=jnp.int32)

    def product(inputs: Array, matrices: PackedMatrix) -> Array:
        return kernels.grouped_product(inputs, matrices.values, sizes)

    outputs = experts.apply(x[order // ids.shape[1]], product, choices[order])
    return (outputs[jnp.argsort(order)].reshape(*ids.shape, -1) * shares[..., None]).sum(axis=1)


def _blend_in_tiles(x: Array, ids: Array, shares: Array, experts: Experts) -> Array:
    """A loop over tiles of rows that chose the same expert."""
    tile = min(len(x), _TILE_ROWS)
    is_choice = ids == jnp.arange(experts.count)[:, None, None]
    shares_by_expert = jnp.where(is_choice, shares, 0).sum(axis=2)  # [experts, rows]
    chosen_so_far = jnp.cumsum(is_choice.any(axis=2), axis=1, dtype=jnp.int32)
    tiles = -(-chosen_so_far[:, -1] // tile)
    ends = jnp.cumsum(tiles)

    def add_tile(number: Array, result: Array) -> Array:
        expert = (ends <= number).sum()

        def product(inputs: Array, matrices: PackedMatrix) -> Array:
            own: Array = matmul(inputs, jax.tree.map(lambda stack: stack[expert], matrices))
            return own

        ranks = (number - ends[expert] + tiles[expert]) * tile + jnp.arange(tile)
        members = (chosen_so_far[expert] <= ranks[:, None]).sum(axis=1)  # len(x), past the last
        outputs = experts.apply(jnp.take(x, members, axis=0, mode="clip"), product, expert)
        share = jnp.take(shares_by_expert[expert], members, mode="clip")[:, None]
        return result.at[members].add(outputs * share, mode="drop")

    return lax.fori_loop(0, ends[-1], add_tile, jnp.zeros_like(x))  # type: ignore[no-any-return]


def _activate(x: Array, kind: str, form: str, limit: float, offset: float) -> Array:
    if form != "gated":
        activated = ACTIVATIONS[kind](x)
        return jnp.square(activated) if form == "squared" else activated
    gate, up = jnp.split(x, 2, axis=1)
    if limit:
        gate, up = gate.clip(max=limit), up.clip(-limit, limit)
    return ACTIVATIONS[kind](gate) * (up + offset if offset else up)
