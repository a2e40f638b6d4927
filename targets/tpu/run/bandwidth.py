"""Measures the bandwidth of the devices that a model is sharded over, all together."""

from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from aotpack.targets.bandwidth import copy_bandwidth
from aotpack.targets.tpu.run.index import AXIS

# On each chip: twice its VMEM, and within what a build leaves beside the cache.
_COPIED_BYTES = 256 << 20
_COLUMNS = 1024


def measure_bandwidth(mesh: Mesh) -> float:
    shape = (mesh.size * _COPIED_BYTES // (4 * _COLUMNS), _COLUMNS)
    sharding = NamedSharding(mesh, PartitionSpec(AXIS))
    array = jax.device_put(np.zeros(shape, np.float32), sharding, may_alias=False)

    def copy(passes: int) -> None:
        nonlocal array
        for _ in range(passes):
            array = _increment(array)
        array.block_until_ready()

    return copy_bandwidth(array.nbytes, copy)


@partial(jax.jit, donate_argnums=0)
def _increment(array: jax.Array) -> jax.Array:
    return array + 1
