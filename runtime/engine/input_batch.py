"""Turns a step's chunks into the flat tensors of its program."""

from collections.abc import Sequence

import numpy as np

from aotpack.runtime.engine import long_rope
from aotpack.runtime.engine.encoder_cache import EncoderCache
from aotpack.runtime.engine.scheduler import Chunk
from aotpack.runtime.package.manifest import ModelSpec
from aotpack.runtime.targets import Array


def decoder_inputs(chunks: Sequence[Chunk], model: ModelSpec) -> dict[str, Array]:
    """All but those that say where each request's cache is."""
    token_ids: list[int] = []
    positions: list[int] = []
    output_rows: list[int] = []
    query_starts = [0]
    for request, start, end, wanted in chunks:
        shift = len(token_ids) - start
        token_ids += request.token_ids[start:end]
        if end > len(request.token_ids):
            token_ids += request.drafts[: end - len(request.token_ids)]
        positions += range(start, end)
        output_rows += range(wanted.start + shift, wanted.stop + shift)
        query_starts.append(len(token_ids))
    return {
        "token_ids": column(token_ids),
        "positions": _with_axes(column(positions), chunks, model),
        "output_rows": column(output_rows),
        "query_starts": column(query_starts),
        "context_lengths": column([chunk.end for chunk in chunks]),
    }


def encoder_inputs(chunks: Sequence[Chunk], with_types: bool) -> dict[str, Array]:
    """Each chunk is a whole text."""
    token_ids: list[int] = []
    bounds = [0]
    for chunk in chunks:
        token_ids += chunk.request.token_ids
        bounds.append(len(token_ids))
    starts, ends = bounds[:-1], [chunk.end for chunk in chunks]
    positions = np.arange(len(token_ids), dtype=np.int32) - column(starts).repeat(ends)
    wanted = np.zeros(len(token_ids), np.bool_)
    types = np.zeros((len(token_ids), 1), np.int32)
    for start, (request, _, end, rows) in zip(starts, chunks, strict=True):
        wanted[start + rows.start : start + rows.stop] = True
        if with_types and request.prompt.token_types:
            types[start : start + end, 0] = request.prompt.token_types
    return {
        "token_ids": column(token_ids),
        "positions": column(positions),
        "cu_seqlens": column(bounds),
        "output_rows": column(np.flatnonzero(wanted)),
        **({"token_types": types} if with_types else {}),
    }


def image_inputs(chunks: Sequence[Chunk], cache: EncoderCache, width: int) -> dict[str, Array]:
    """The features that this step consumes, after a row of zeros for the tokens of text."""
    features = [np.zeros((1, width), np.float32)]
    rows = np.zeros((sum(chunk.end - chunk.start for chunk in chunks), 1), np.int32)
    first_row = 0
    for request, start, end, _ in chunks:
        for image in request.prompt.images_within(start, end):
            encoding, filled = cache.entry(request, image).features, request.prompt.filled_by(image)
            assert encoding is not None
            low, high = filled.searchsorted([start, end])
            features.append(encoding[low:high])
            rows[first_row + filled[low:high] - start] = 1
        first_row += end - start
    rows *= rows.cumsum(axis=0, dtype=np.int32)
    return {"image_features": np.concatenate(features), "image_rows": rows}


def lookahead(chunks: Sequence[Chunk]) -> Array:
    """For each token, how many more of its image follow it."""
    counts = np.zeros((sum(chunk.end - chunk.start for chunk in chunks), 1), np.int32)
    first_row = 0
    for request, start, end, _ in chunks:
        for image in request.prompt.images_within(start, end):
            positions = np.arange(max(start, image.start), image.end)
            counts[first_row + positions - start, 0] = image.end - 1 - positions
        first_row += end - start
    return counts


def column(values: Sequence[int] | Array) -> Array:
    return np.array(values, np.int32).reshape(-1, 1)


def _with_axes(positions: Array, chunks: Sequence[Chunk], model: ModelSpec) -> Array:
    if "vision" in model and (axes := model["vision"]["position_axes"]) > 1:
        return np.concatenate([_mrope_positions(chunk, axes) for chunk in chunks])
    return long_rope.position_axes(positions, chunks, model)


def _mrope_positions(chunk: Chunk, axes: int) -> Array:
    positions = np.arange(chunk.start, chunk.end, dtype=np.int32)[:, None].repeat(axes, axis=1)
    if (of_prompt := chunk.request.prompt.positions) is not None:
        positions += of_prompt.max() + 1 - len(of_prompt)  # the answer follows on from the prompt
        known = of_prompt[chunk.start : chunk.end]
        positions[: len(known)] = known
    return positions
