"""The ops that read a matrix of weights."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from aotpack.targets.tpu.build.packing import Packed

_LANES = 128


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
