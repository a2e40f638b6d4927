"""Turns a program's inputs into the ONNX graph's. The check route gets the very same arrays."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, TypedDict

import numpy as np

from aotpack.runtime.package.manifest import ProgramSpec
from aotpack.runtime.targets import Array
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
_BATCH_MULTIPLE = 8
# The sizes that equal the number of requests when each brings one token.
_PER_REQUEST = ("tokens", "outputs", "requests")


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


class Pages(NamedTuple):
    block_size: int
    spare_block: int  # what the requests that fill up a batch write to


class Step(NamedTuple):
    arrays: dict[str, Array]
    output_rows: list[int]  # of each output, those that are no padding
    batch: int | None = None  # for a decode step, whose shapes are among a few, its padded rows


def make_step(
    spec: ProgramSpec, inputs: Mapping[str, Array], names: Collection[str], pages: Pages
) -> Step:
    """`names` are the graph's inputs, but for its cache and states."""
    specs, sizes = given_inputs(spec), sizes_of(spec, inputs)
    arrays = {s["name"]: np.asarray(inputs[s["name"]], s["dtype"]) for s in specs}
    output_rows = [rows_of(output, sizes) for output in spec["outputs"]]

    batch = padded_batch(sizes["requests"]) if _STARTS in names and _is_decode(sizes) else None
    for tensor in specs:
        name, size = tensor["name"], tensor["rows"]
        units = batch if batch and size in _PER_REQUEST else 1  # not every kernel takes no rows
        arrays[name] = _with_rows(arrays[name], units * tensor["multiple"])
    if _STARTS in names:
        starts = np.arange(batch + 1) if batch else inputs["query_starts"][:, 0]
        arrays[_STARTS] = starts.astype(np.int32)
    if BOUNDS in names:
        arrays |= _decode_paging(spec, inputs, batch, pages) if batch else _paging(inputs)
    if STATE_READ in names:
        arrays |= _state_rows(inputs, batch or sizes["requests"])
    for source in (name.removesuffix(".offsets") for name in names if name.endswith(".offsets")):
        arrays |= _sequences(source, arrays[source][:, 0])
    return Step({name: np.ascontiguousarray(arrays[name]) for name in names}, output_rows, batch)


def leaving_states(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The same step, with its new states thrown away."""
    return {
        name: np.full_like(array, _SPARE_ROW) if name == STATE_WRITE else array
        for name, array in arrays.items()
    }


def _is_decode(sizes: Mapping[str, int]) -> bool:
    requests = sizes["requests"]
    usual = dict.fromkeys(_PER_REQUEST, requests) | {"bounds": requests + 1}
    return all(count == usual.get(size, 1) for size, count in sizes.items())


def padded_batch(requests: int) -> int:
    if requests < _BATCH_MULTIPLE:
        return _power_of_two(requests)
    return requests + -requests % _BATCH_MULTIPLE


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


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


def _decode_paging(
    spec: ProgramSpec, inputs: Mapping[str, Array], batch: int, pages: Pages
) -> dict[str, Array]:
    """A CUDA graph keeps the bounds that it was captured with, so they follow from the shapes."""
    lengths = inputs["context_lengths"][:, 0]
    used = -(-int(lengths.max()) // pages.block_size)
    width, tables = _power_of_two(used), {}
    for name in block_tables(spec):
        tables[name] = np.full((batch, width), pages.spare_block, np.int32)
        tables[name][: len(lengths), :used] = inputs[name][:, :used]
    at_most, above = (blocks * pages.block_size for blocks in (width, width // 2))
    return {
        **tables,
        "paging.past_lengths": _with_rows((lengths - 1).astype(np.int32), batch),
        BOUNDS: np.array([1, at_most, above + 1], np.int32),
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
