"""What a lowering gets beside its op's arguments."""

from dataclasses import dataclass
from typing import Any

from jax import Array


@dataclass(frozen=True)
class Context:
    """A lowering is `f(context, **arguments)`, and is traced by JAX. Values are float32 or int32
    arrays, padded to the bucket and cut down to one shard's columns. A matrix is a `Packed`, or
    in int4 a `PackedInt4`."""

    dtype: Any  # of the operands of attention's products: float32 or bfloat16
    pallas: bool  # whether TPU kernels may be used


# A `cache` or a `state`: an array for each layer, which the lowering replaces.
Cache = dict[int, Array]
