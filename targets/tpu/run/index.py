"""What a package says of its StableHLO. docs/tpu.md describes each field."""

from typing import NotRequired, TypedDict

INDEX_VERSION = 1
INDEX = "stablehlo/index.json"
WEIGHTS = "stablehlo/weights.bin"
AXIS = "shards"  # of the mesh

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


class Bucket(TypedDict):
    sizes: dict[str, int]  # what each named size of the signature is padded to
    pieces: list[list[int]]  # for each output, the rows of each array that it is returned in
    plain: str  # members
    pallas: NotRequired[str]
    executable: NotRequired[str]


class Program(TypedDict):
    """Takes its weights, inputs, cache and state. Returns its outputs' pieces, cache and state."""

    weights: list[int]
    cache: list[CacheLayer]
    state: list[list[int]]  # the shapes of float32 arrays of [slots, ...], whole on every shard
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


def is_stepped(program: Program) -> bool:
    """Whether it keeps something from one call to the next."""
    return bool(program["cache"] or program["state"])
