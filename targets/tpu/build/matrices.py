"""The ops that read a matrix of weights."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from aotpack.targets.tpu.build.packing import PackedInt4, PackedMatrix

LANES = 128  # of a TPU's vector registers


def precision_for(dtype: DTypeLike) -> str:
    """Unless told, a TPU rounds float32 operands."""
    return "highest" if dtype == jnp.float32 else "default"


def contract(subscripts: str, left: Array, right: Array) -> Array:
    """In the type of `right`, summed in float32."""
    return jnp.einsum(
        subscripts,
        left.astype(right.dtype),
        right,
        precision=precision_for(right.dtype),
        preferred_element_type=jnp.float32,
    )


@jax.jit
def matmul(x: Array, weight: PackedMatrix) -> Array:
    if weight.scales is None:
        return contract("ti,oi->to", x, weight.values)
    groups, group, _ = weight.values.shape
    x = jnp.pad(x, ((0, 0), (0, groups * group - x.shape[1]))).reshape(-1, groups, group)
    return contract("tgi,gio->to", x, _dequantized(weight, jnp.bfloat16))


def rows_of(weight: PackedMatrix, ids: Array) -> Array:
    """Quantized rows come padded to whole groups."""
    if weight.scales is None:
        return jnp.take(weight.values, ids, axis=0, mode="clip").astype(jnp.float32)
    outputs = weight.values.shape[-1]
    lanes = min(LANES, outputs)

    # A row lies across the last axis, and to gather from that libtpu would transpose the table.
    def row(index: Array) -> Array:
        start = jnp.minimum(index // lanes * lanes, outputs - lanes)
        near = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, lanes, -1), weight)
        scaled = _dequantized(near, jnp.float32)
        return jnp.where(jnp.arange(lanes) == index - start, scaled, 0).sum(axis=-1)

    return lax.map(row, ids).reshape(len(ids), -1)  # type: ignore[no-any-return]


def _dequantized(weight: PackedMatrix, dtype: DTypeLike) -> Array:
    assert weight.scales is not None
    levels: Array = weight.values.astype(dtype)
    if isinstance(weight, PackedInt4):
        levels -= weight.zero_points[:, None].astype(dtype)
    scales: Array = weight.scales[:, None].astype(dtype)
    return levels * scales
