"""Fits a call's inputs to the static shapes of a bucket."""

from collections.abc import Iterator, Mapping

import numpy as np

from aotpack.runtime.errors import EngineError
from aotpack.runtime.package.manifest import ProgramSpec, TensorSpec
from aotpack.runtime.targets import Array
from aotpack.targets.program_inputs import given_inputs, rows_of
from aotpack.targets.tpu.run.index import Bucket, Program

# The size of the inputs that choose which rows a program returns.
CHOSEN_ROWS = "outputs"
# Those with no cache whose rows are bounded by a step's tokens.
TEXT_PROGRAMS = ("encoder", "head")


def choose_bucket(name: str, program: Program, sizes: Mapping[str, int]) -> int:
    for number, bucket in enumerate(program["buckets"]):
        limits = bucket["sizes"]
        excess = [size for size in sizes if size != CHOSEN_ROWS and sizes[size] > limits[size]]
        if not excess:
            return number
    size = excess[0]
    raise EngineError(
        f"the {name} program was given {sizes[size]} {size}, and its largest bucket takes "
        f"{limits[size]}. Build the package with larger buckets."
    )


def passes(
    signature: ProgramSpec, bucket: Bucket, inputs: Mapping[str, Array]
) -> Iterator[Mapping[str, Array]]:
    """A bucket returns a row for each request. To get more, as for a prompt's logprobs, the step
    is run again: it writes the same keys and values to the same places. Only the last pass writes
    a recurrent state, which the others say by inverting the slots."""
    choosers = [spec["name"] for spec in given_inputs(signature) if spec["rows"] == CHOSEN_ROWS]
    if not choosers:
        yield inputs
        return
    step, rows = bucket["sizes"][CHOSEN_ROWS], len(inputs[choosers[0]])
    for start in range(0, rows or 1, step):
        part = {name: inputs[name][start : start + step] for name in choosers}
        if start + step < rows and "state_slots" in inputs:
            part["state_slots"] = ~inputs["state_slots"]
        yield {**inputs, **part}


def padded_shape(spec: TensorSpec, sizes: Mapping[str, int], table_width: int) -> tuple[int, int]:
    return rows_of(spec, sizes), spec["width"] or table_width


def pad(array: Array, shape: tuple[int, int], dtype: str) -> Array:
    """With zeros, whatever the input: the programs know them for padding where it matters."""
    padded = np.zeros(shape, dtype)
    padded[: len(array), : array.shape[1]] = array
    return padded
