"""What a package says of its StableHLO. docs/tpu.md describes each field."""

from pathlib import PurePosixPath
from typing import NotRequired, TypedDict

INDEX_VERSION = 2  # the newest. A build writes `version_for` its index.
INDEX = "stablehlo/index.json"
WEIGHTS = "stablehlo/weights.bin"
AXIS = "shards"  # of the mesh
UINT4 = "uint4"  # stored two to a byte along the last axis, the first in the low half

# The blocks that a plain-attention module is written for. No other array of the cache's rank has
# this many rows, so that loading can put another number in its place.
PLAIN_BLOCKS = 61


class StoredArray(TypedDict):
    name: str
    dtype: str
    shape: list[int]
    offset: int
    split: bool  # evenly among the shards, along the first axis


class CacheLayer(TypedDict):
    """An array of [blocks, block size, slots, width]. The shards divide the slots."""

    dtype: str
    slots: int  # each head's key, then its value
    width: int
    by_head: NotRequired[bool]  # it is [blocks, heads, block size, 2, width] instead


class Cost(TypedDict):
    """XLA's estimate for one call, on each chip."""

    flops: int
    bytes: int  # read and written


class Bucket(TypedDict):
    sizes: dict[str, int]  # what each named size of the signature is padded to
    pieces: list[list[int]]  # for each output, the rows of each array that it is returned in
    plain: str  # members
    pallas: NotRequired[str]
    executable: NotRequired[str]
    kernels_refused: NotRequired[bool]  # so `pallas` and the executable have plain ops for some
    cost: NotRequired[Cost]


class Program(TypedDict):
    """Takes its weights, inputs, cache and state. Returns its outputs' pieces, cache and state."""

    weights: list[int]
    cache: list[CacheLayer]
    state: list[list[int]]  # the shapes of float32 arrays of [slots, ...]
    split_state: NotRequired[list[int]]  # those whose second axis the shards divide
    table_width: int
    buckets: list[Bucket]  # smallest first


class Index(TypedDict):
    version: int
    shards: int
    block_size: int
    block_bytes: int
    slots: int
    state_bytes: int  # of one slot
    weights: list[StoredArray]
    programs: dict[str, Program]


def name_of(bucket: Bucket) -> str:
    """Such as decoder-16."""
    return PurePosixPath(bucket["plain"]).stem


def is_stepped(program: Program) -> bool:
    """Whether it keeps something from one call to the next."""
    return bool(program["cache"] or program["state"])


def version_for(index: Index) -> int:
    """The oldest that has all that it uses."""
    programs = index["programs"].values()
    needs_second = (
        any(array["dtype"] == UINT4 for array in index["weights"])
        or any(program.get("split_state") for program in programs)
        or any(layer.get("by_head") for program in programs for layer in program["cache"])
    )
    return 2 if needs_second else 1
