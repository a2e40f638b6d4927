"""The primitives in JAX. Every value is float32 already, and XLA fuses their chains."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from aotpack.targets.tpu.build.context import Context


def _divide(x: Array, y: Array) -> Array:
    """XLA may multiply by a reciprocal, and then 47 / 47 would floor to 0."""
    quotient = x / y
    whole = jnp.round(quotient)
    return jnp.where(whole * y == x, whole, quotient)


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "neg": jnp.negative,
    "abs": jnp.abs,
    "floor": jnp.floor,
    "sqrt": jnp.sqrt,
    "exp": jnp.exp,
    "log": jnp.log,
    "sin": jnp.sin,
    "cos": jnp.cos,
    "tanh": jnp.tanh,
    "erf": lambda x: 1 - lax.erfc(x),  # erf itself would be an op from outside StableHLO
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": _divide,
    "pow": jnp.power,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "less": jnp.less,
    "less_equal": jnp.less_equal,
    "equal": jnp.equal,
    "where": lambda x, y, z: jnp.where(x != 0, y, z),
}
_REDUCTIONS: dict[str, Callable[..., Array]] = {"sum": jnp.sum, "max": jnp.max}


def nearest_places(indices: Array, count: int) -> Array:
    """Floats as integers below `count`."""
    return indices.astype(jnp.int32).clip(0, count - 1)


def _pointwise(
    c: Context, function: str, x: Array, y: Array | None = None, z: Array | None = None
) -> Array:
    operands = (operand for operand in (x, y, z) if operand is not None)
    return _FUNCTIONS[function](*operands).astype(jnp.float32)


def _reduce_runs(c: Context, x: Array, run: int, kind: str) -> Array:
    return _REDUCTIONS[kind](x.reshape(len(x), -1, run), axis=2)


def _take_columns(c: Context, x: Array, sources: Sequence[int]) -> Array:
    if len(set(sources)) == 1:  # unlike a gather, a broadcast fuses into what reads it
        return jnp.broadcast_to(x[:, sources[0], None], (len(x), len(sources)))
    return x[:, np.array(sources, np.int32)]


def _top_k(c: Context, x: Array, run: int, count: int) -> Array:
    """Takes one place at a time. That needs no sort, and no op from outside StableHLO."""
    runs = jnp.where(jnp.isnan(x), -jnp.inf, x).reshape(len(x), -1, run)

    def take_largest(is_left: Array, _: None) -> tuple[Array, Array]:
        largest = jnp.where(is_left, runs, -jnp.inf).max(axis=2, keepdims=True)
        place = (is_left & (runs == largest)).argmax(axis=2)
        return is_left & (jnp.arange(run) != place[:, :, None]), place

    _, places = lax.scan(take_largest, jnp.ones(runs.shape, bool), length=count)
    return places.transpose(1, 2, 0).reshape(len(x), -1).astype(jnp.float32)


def _gather_runs(c: Context, x: Array, indices: Array, run: int) -> Array:
    runs = x.reshape(*x.shape[:-1], -1, run)
    places = nearest_places(indices, runs.shape[-2])
    is_table = x.ndim == 1
    found = runs[places] if is_table else jnp.take_along_axis(runs, places[:, :, None], axis=1)
    return found.reshape(len(indices), -1)


PRIMITIVES: dict[str, Callable[..., Array]] = {
    "pointwise": _pointwise,
    "to_float": lambda c, x: x.astype(jnp.float32),
    "reduce_runs": _reduce_runs,
    "take_columns": _take_columns,
    "join_columns": lambda c, x, other: jnp.concatenate([x, other], axis=1),
    "top_k": _top_k,
    "gather_runs": _gather_runs,
}
