"""The indices that the IR's paged ops and attention take, derived from a program's inputs."""

from collections.abc import Iterator, Mapping

import numpy as np

from aotpack.runtime.targets import Array
from aotpack.targets.program_inputs import BLOCK_TABLE, past_lengths, state_rows

EXTRA_STATE_ROWS = 1  # before the slots, a table has a row that stays zeros
# How often a state is also saved before a step's end. With 0, some kernels would save none at all.
_NEVER = 1 << 30


def derive(source: str, inputs: Mapping[str, Array], block_size: int) -> dict[str, Array]:
    """The IR's inputs that are named `source`, a dot, and a word."""
    if source == "paging":
        derived = _paging(inputs, block_size)
    elif source == "context":
        derived = _context(inputs, block_size)
    elif source == "slots":
        derived = _slots(inputs)
    else:
        derived = _sequences(inputs[source][:, 0])
    return {f"{source}.{name}": array for name, array in derived.items()}


def _paging(inputs: Mapping[str, Array], block_size: int) -> dict[str, Array]:
    starts, lengths = inputs["query_starts"][:, 0], inputs["context_lengths"][:, 0]
    counts = -(-lengths // block_size)
    is_used = np.arange(most := counts.max()) < counts[:, None]
    return {
        "past_lengths": past_lengths(inputs),
        "query_starts": starts,
        **{f"blocks{group}": table[:, :most][is_used] for group, table in _tables(inputs)},
        "block_starts": np.concatenate([[0], counts.cumsum()]),
        "longest": lengths.max(),
    }


def _context(inputs: Mapping[str, Array], block_size: int) -> dict[str, Array]:
    """Each request's tokens, padded with its last one: no other's, and nothing stale, is read."""
    starts, lengths = inputs["query_starts"][:, 0], inputs["context_lengths"]
    past, queries = past_lengths(inputs)[:, None], _sequences(starts)
    seen = np.minimum(np.arange(lengths.max()), lengths - 1)
    blocks, offsets = np.divmod(seen, block_size)
    return {
        **{
            f"slots{group}": np.take_along_axis(table, blocks, axis=1) * block_size + offsets
            for group, table in _tables(inputs)
        },
        "new_rows": np.where(seen < past, -1, seen - past + starts[:-1, None]),
        "queries": queries["rows"],
        "positions": queries["rows"] - starts[:-1, None] + past,
        "places": queries["places"],
    }


def _tables(inputs: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
    """Each cache group's block table, after what its name ends in."""
    for name, array in inputs.items():
        if name.startswith(BLOCK_TABLE):
            yield name.removeprefix(BLOCK_TABLE), array


def _slots(inputs: Mapping[str, Array]) -> dict[str, Array]:
    starts = inputs["query_starts"][:, 0]
    return {
        "query_starts": starts,
        "rows": np.stack(state_rows(inputs, first_slot_row=EXTRA_STATE_ROWS), axis=1).ravel(),
        "row_starts": np.arange(len(starts)) * 2,
        "past_lengths": past_lengths(inputs),
        "intervals": np.full(len(starts) - 1, _NEVER),
    }


def _sequences(bounds: Array) -> dict[str, Array]:
    """`rows` pads each sequence to the longest, and `places` undoes that."""
    lengths = np.diff(bounds)[:, None]
    offsets = np.arange(lengths.max())
    is_real = offsets < lengths
    return {
        "rows": bounds[:-1, None] + np.minimum(offsets, lengths - 1),
        "mask": np.where(is_real, 0, -np.inf)[:, None, None],
        "places": np.flatnonzero(is_real),
    }


def new_slots(context: Mapping[str, Array], group: str) -> Iterator[tuple[slice, int]]:
    """Runs of a step's rows that lie together in the cache, and the slot where each begins."""
    is_new = context["context.new_rows"] >= 0
    slots = np.empty(len(context["context.places"]), np.int64)
    slots[context["context.new_rows"][is_new]] = context[f"context.slots{group}"][is_new]
    starts = [0, *(np.flatnonzero(np.diff(slots) != 1) + 1).tolist()]
    for start, end in zip(starts, [*starts[1:], len(slots)], strict=True):
        yield slice(start, end), int(slots[start])
