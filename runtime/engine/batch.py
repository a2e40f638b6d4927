"""Turns a step's chunks into the flat tensors of the decoder program."""

from collections.abc import Sequence

import numpy as np

from aotpack.runtime.engine.scheduler import Chunk
from aotpack.runtime.manifest import ModelSpec
from aotpack.runtime.targets import Array


def decoder_inputs(chunks: Sequence[Chunk], model: ModelSpec) -> dict[str, Array]:
    token_ids: list[int] = []
    positions: list[int] = []
    output_rows: list[int] = []
    query_starts = [0]
    widest = max(len(chunk.request.blocks) for chunk in chunks)
    block_table = np.zeros((len(chunks), widest), np.int32)
    for index, (request, start, end, first_wanted) in enumerate(chunks):
        token_ids += request.token_ids[start:end]
        positions += range(start, end)
        output_rows += range(len(token_ids) - (end - first_wanted), len(token_ids))
        query_starts.append(len(token_ids))
        block_table[index, : len(request.blocks)] = request.blocks
    return {
        "token_ids": _column(token_ids),
        "positions": _on_axes(_column(positions), chunks, model),
        "output_rows": _column(output_rows),
        "query_starts": _column(query_starts),
        "context_lengths": _column([chunk.end for chunk in chunks]),
        "block_table": block_table,
    }


def _column(values: list[int]) -> Array:
    return np.array(values, np.int32).reshape(-1, 1)


def _on_axes(positions: Array, chunks: Sequence[Chunk], model: ModelSpec) -> Array:
    if model["long_context_after"] is None:
        return positions
    # One axis has the short context's frequencies, and the other the long one's.
    is_long = np.repeat([c.request.is_long for c in chunks], [c.end - c.start for c in chunks])
    return positions * np.stack([~is_long, is_long], axis=1)
