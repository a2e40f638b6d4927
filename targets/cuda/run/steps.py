"""Turns a program's inputs into the ONNX graph's. The check route gets the very same arrays."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, TypedDict

import numpy as np

from aotpack.runtime.package.manifest import ProgramSpec
from aotpack.runtime.targets import Array
from aotpack.targets.cuda.run.shapes import Pages, Shape, padded_shape
from aotpack.targets.program_inputs import (
    ZERO_STATE_ROW,
    block_tables,
    given_inputs,
    past_lengths,
    rows_of,
    sizes_of,
    state_rows,
)

BOUNDS = "paging.bounds"  # the one input that stays on the host
STATE_READ, STATE_WRITE = "state.read", "state.write"
UPDATED = ".updated"  # ends the name of the output that a table of states is written through
# Before the slots, a table has a row that stays zeros, and one that padding writes to.
_SPARE_ROW, EXTRA_STATE_ROWS = 1, 2
_STARTS = "paging.query_starts"


class Layer(TypedDict):
    """Its keys, and its values, are [blocks, block size, heads, head_dim]."""

    layer: int
    heads: int
    head_dim: int


class State(TypedDict):
    """A table of [rows, *shape]."""

    name: str
    shape: list[int]
    dtype: str


class Step(NamedTuple):
    arrays: dict[str, Array]
    output_rows: list[int]  # of each output, those that are no padding
    batch: int | None = None  # for a step with a `Shape`, the rows of an output with its padding


def make_step(
    spec: ProgramSpec, inputs: Mapping[str, Array], names: Collection[str], pages: Pages
) -> Step:
    """`names` are the graph's inputs, but for its cache and states."""
    specs, sizes = given_inputs(spec), sizes_of(spec, inputs)
    arrays = {s["name"]: np.asarray(inputs[s["name"]], s["dtype"]) for s in specs}
    output_rows = [rows_of(output, sizes) for output in spec["outputs"]]

    shape = None
    if _STARTS in names:
        shape = padded_shape(sizes, int(inputs["context_lengths"].max()), pages)
        arrays[_STARTS] = _query_starts(inputs["query_starts"][:, 0], shape)
    padded = shape.sizes if shape else {}
    for tensor in specs:
        units = padded.get(tensor["rows"], 1)  # not every kernel takes no rows
        arrays[tensor["name"]] = _with_rows(arrays[tensor["name"]], units * tensor["multiple"])
    if BOUNDS in names:
        arrays |= _padded_paging(spec, inputs, shape, pages) if shape else _paging(inputs)
    if STATE_READ in names:
        arrays |= _state_rows(inputs, (padded or sizes)["requests"])
    for source in (name.removesuffix(".offsets") for name in names if name.endswith(".offsets")):
        arrays |= _sequences(source, arrays[source][:, 0])
    arrays = {name: np.ascontiguousarray(arrays[name]) for name in names}
    return Step(arrays, output_rows, rows_of(spec["outputs"][0], padded) if shape else None)


def leaving_states(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The same step, with its new states thrown away."""
    return {
        name: np.full_like(array, _SPARE_ROW) if name == STATE_WRITE else array
        for name, array in arrays.items()
    }


def _query_starts(starts: Array, shape: Shape | None) -> Array:
    """Each request of padding takes as many of the tokens of padding as it may."""
    if shape:
        ends = starts[-1] + shape.most_new * np.arange(1, shape.requests + 2 - len(starts))
        starts = np.concatenate([starts, np.minimum(ends, shape.tokens)])
    return starts.astype(np.int32)


def _with_rows(array: Array, at_least: int) -> Array:
    if len(array) >= at_least:
        return array
    padded = np.zeros((at_least, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


def _paging(inputs: Mapping[str, Array]) -> dict[str, Array]:
    most_new, longest = np.diff(inputs["query_starts"][:, 0]).max(), inputs["context_lengths"].max()
    return {
        "paging.past_lengths": past_lengths(inputs).astype(np.int32),
        BOUNDS: np.array([most_new, longest, longest], np.int32),
    }


def _padded_paging(
    spec: ProgramSpec, inputs: Mapping[str, Array], shape: Shape, pages: Pages
) -> dict[str, Array]:
    tables = {}
    for name in block_tables(spec):
        given = inputs[name][:, : shape.blocks]
        tables[name] = np.full((shape.requests, shape.blocks), pages.spare_block, np.int32)
        tables[name][: len(given), : given.shape[1]] = given
    at_most = shape.blocks * pages.block_size
    return {
        **tables,
        "paging.past_lengths": _with_rows(past_lengths(inputs).astype(np.int32), shape.requests),
        BOUNDS: np.array([shape.most_new, at_most, shape.at_least], np.int32),
    }


def _state_rows(inputs: Mapping[str, Array], batch: int) -> dict[str, Array]:
    read = np.full(batch, ZERO_STATE_ROW, np.int32)
    write, count = np.full((batch, 1), _SPARE_ROW, np.int32), len(inputs["state_slots"])
    read[:count], write[:count, 0] = state_rows(inputs, first_slot_row=EXTRA_STATE_ROWS)
    return {STATE_READ: read, STATE_WRITE: write}


def _sequences(source: str, starts: Array) -> dict[str, Array]:
    """`offsets` lists where each row would be if sequences were padded, and then the padding."""
    lengths = np.diff(starts)
    is_padding = np.arange(lengths.max()) >= lengths[:, None]
    offsets = np.argsort(is_padding, axis=None, kind="stable").reshape(is_padding.shape)
    return {f"{source}.offsets": offsets.astype(np.int32), f"{source}.starts": starts}
