"""LongRoPE: past a threshold, a model rotates the whole sequence by other frequencies."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from aotpack.runtime.engine.request import Request
from aotpack.runtime.engine.scheduler import Chunk, Scheduler
from aotpack.runtime.package.manifest import ModelSpec
from aotpack.runtime.targets import Array

_LONG = "long context"  # a request's `extra_hash_key` once it is past the threshold


def scheduler_class(model: ModelSpec) -> Callable[..., Scheduler]:
    threshold = model["long_context_after"]
    return Scheduler if threshold is None else partial(_LongRopeScheduler, threshold)


def position_axes(positions: Array, chunks: Sequence[Chunk], model: ModelSpec) -> Array:
    """The program has an axis for each set of frequencies, and the unused one gets 0."""
    if model["long_context_after"] is None:
        return positions
    of_chunks = [chunk.request.extra_hash_key == _LONG for chunk in chunks]
    is_long = np.repeat(of_chunks, [chunk.end - chunk.start for chunk in chunks])
    return np.where(np.stack([~is_long, is_long], axis=1), positions, 0)


class _LongRopeScheduler(Scheduler):
    def __init__(self, threshold: int, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._threshold = threshold

    def add(self, request: Request) -> None:
        request.extra_hash_key = _LONG if len(request.token_ids) > self._threshold else ""
        super().add(request)

    def advance(self, chunk: Chunk, rejected: int = 0) -> None:
        super().advance(chunk, rejected)
        request = chunk.request
        is_long = len(request.token_ids) > self._threshold
        if is_long and request.extra_hash_key != _LONG and not request.finished:
            # Its cached keys have the short frequencies, so it computes them again.
            request.extra_hash_key, request.block_hashes = _LONG, []
            self.requeue(request)

    def _with_drafts(self, chunks: list[Chunk], budget: int) -> list[Chunk]:
        for request, *_ in chunks:
            if (room := self._threshold - len(request.token_ids)) >= 0:
                del request.drafts[room:]  # those past the threshold need the other frequencies
        return super()._with_drafts(chunks, budget)
