"""What the executors derive from a program's signature and inputs."""

from collections.abc import Mapping

import numpy as np

from aotpack.runtime.package.manifest import ProgramSpec, TensorSpec
from aotpack.runtime.targets import Array

BLOCK_TABLE = "block_table"  # the first cache group's. The next one's is block_table_1.
ZERO_STATE_ROW = 0  # of a table of states. It stays zeros, for requests that have no state yet.


def given_inputs(signature: ProgramSpec) -> list[TensorSpec]:
    """Those that come with each call. The executor itself holds the cache and the state."""
    return [spec for spec in signature["inputs"] if spec["dtype"] not in ("cache", "state")]


def block_tables(signature: ProgramSpec) -> list[str]:
    return [spec["name"] for spec in signature["inputs"] if spec["name"].startswith(BLOCK_TABLE)]


def sizes_of(signature: ProgramSpec, inputs: Mapping[str, Array]) -> dict[str, int]:
    """The value of each named size in this call."""
    return {s["rows"]: len(inputs[s["name"]]) // s["multiple"] for s in given_inputs(signature)}


def rows_of(spec: TensorSpec, sizes: Mapping[str, int]) -> int:
    return sizes[spec["rows"]] * spec["multiple"]


def past_lengths(inputs: Mapping[str, Array]) -> Array:
    """How many of each request's tokens came before this step."""
    return inputs["context_lengths"][:, 0] - np.diff(inputs["query_starts"][:, 0])


def state_rows(inputs: Mapping[str, Array], first_slot_row: int) -> tuple[Array, Array]:
    """The row of a table of states that each request reads, and the one that it writes."""
    own = inputs["state_slots"][:, 0] + first_slot_row
    return np.where(past_lengths(inputs), own, ZERO_STATE_ROW), own
