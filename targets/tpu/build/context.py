"""What a lowering gets beside its op's arguments."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from jax import Array


class Kernels(IntEnum):
    """Which Pallas kernels a module may have."""

    NONE = 0
    NARROW_PAGED_ATTENTION = 1  # for heads up to 128 wide
    ALL = 2


@dataclass(frozen=True)
class Context:
    """A lowering is `f(context, **arguments)`, and is traced by JAX. Values are float32 or int32
    arrays, padded to the bucket and cut down to one shard's columns. A matrix is a `Packed`, or
    in int4 a `PackedInt4`."""

    dtype: Any  # of the operands of attention's products: float32 or bfloat16
    kernels: Kernels

    @property
    def pallas(self) -> bool:
        """Whether TPU kernels may be used."""
        return self.kernels != Kernels.NONE


# A `cache` or a `state`: an array for each layer, which the lowering replaces.
Cache = dict[int, Array]
