"""Moves a value from one division among the shards to another."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from aotpack.targets.tpu.build.sharding import PADDING, Share
from aotpack.targets.tpu.run.index import AXIS


def redistribute(x: Array, width: int, have: Share | None, need: Share | None) -> Array:
    """`None` is all `width` columns, on every shard."""
    if have is not None and need is not None:
        count = need.shape[1]
        for start in np.flatnonzero((have == need[:, :1]).all(axis=0)):
            if np.array_equal(have[:, start : start + count], need):
                return x[:, start : start + count]
    if have is not None:
        x = _gather(x, width, have)
    if need is None:
        return x
    if np.array_equal(need.ravel(), np.arange(need.size)):  # a TPU is slow to gather columns
        return lax.dynamic_slice_in_dim(x, lax.axis_index(AXIS) * need.shape[1], need.shape[1], 1)
    mine = jnp.asarray(need, jnp.int32)[lax.axis_index(AXIS)]
    return jnp.where(mine == PADDING, 0, jnp.take(x, mine, axis=1, mode="clip"))


def _gather(x: Array, width: int, share: Share) -> Array:
    gathered: Array = lax.all_gather(x, AXIS, axis=1, tiled=True)
    columns = share.ravel()
    if np.array_equal(columns[:width], np.arange(width)):
        return gathered[:, :width]
    places = np.zeros(width, np.int32)
    places[columns[columns != PADDING]] = np.flatnonzero(columns != PADDING)
    return gathered[:, places]
