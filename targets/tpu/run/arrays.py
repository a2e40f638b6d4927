"""The arrays that stay on the devices, as a module takes them: weights, cache and state."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from aotpack.runtime.targets import Array
from aotpack.targets.tpu.run.index import AXIS, UINT4, CacheLayer, Program, StoredArray

WHOLE = PartitionSpec()


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    partition: PartitionSpec = WHOLE

    def bytes_per_shard(self, shards: int) -> int:
        size = math.prod(self.shape) * jax.dtypes.itemsize_bits(self.dtype) // 8
        return size if self.partition == WHOLE else size // shards


def weight_spec(stored: StoredArray) -> ArraySpec:
    partition = PartitionSpec(AXIS) if stored["split"] else WHOLE
    return ArraySpec(tuple(stored["shape"]), stored["dtype"], partition)


def cache_spec(layer: CacheLayer, blocks: int, block_size: int, dtype: str) -> ArraySpec:
    slots, width = layer["slots"], layer["width"]
    if layer.get("by_head"):
        shape = (blocks, slots // 2, block_size, 2, width)
        return ArraySpec(shape, dtype, PartitionSpec(None, AXIS))
    return ArraySpec((blocks, block_size, slots, width), dtype, PartitionSpec(None, None, AXIS))


def state_specs(program: Program) -> list[ArraySpec]:
    split = program.get("split_state", [])
    return [
        ArraySpec(tuple(shape), "float32", PartitionSpec(None, AXIS) if number in split else WHOLE)
        for number, shape in enumerate(program["state"])
    ]


def read_weight(file: memoryview, stored: StoredArray) -> Array:
    """A view of the file, but for uint4, of which PJRT wants a byte for each."""
    dtype, (*outer, last) = jnp.dtype(stored["dtype"]), stored["shape"]
    if stored["dtype"] != UINT4:
        return np.ndarray(stored["shape"], dtype, file, stored["offset"])
    pairs = np.ndarray((*outer, -(-last // 2)), np.uint8, file, stored["offset"])
    levels = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*outer, -1)
    return levels[..., :last].view(dtype)
