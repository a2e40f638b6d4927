"""Decides which tokens each step computes. It follows vLLM V1's policy, and touches no tensor."""

import time
from bisect import bisect_left, insort
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from aotpack.runtime.engine.caches.coordinator import Caches
from aotpack.runtime.engine.encoder_cache import EncoderCache
from aotpack.runtime.engine.request import Request

_SORT_KEY = attrgetter("sort_key")


class Chunk(NamedTuple):
    """The positions of one request that a step computes, and those whose output it wants.

    Positions past the request's tokens hold its drafts.
    """

    request: Request
    start: int
    end: int
    wanted: range


class Scheduler:
    """Both queues are sorted by priority and arrival. Each request must fit in the caches alone.

    With no cache, as for an encoder, a request runs whole, and alone if it is longer than the
    budget. With `whole_images`, no chunk ends inside an image, so one may overrun the budget.
    """

    def __init__(
        self,
        caches: Caches,
        encoder_cache: EncoderCache,
        *,
        token_budget: int,
        max_running: int,
        whole_images: bool = False,
    ) -> None:
        self.caches = caches
        self.encoder_cache = encoder_cache
        self.token_budget = token_budget
        self.max_running = max_running
        self.running: list[Request] = []
        self.waiting: list[Request] = []
        self.preemptions = self.cache_queries = self.cache_hits = 0
        self._runs_whole = not caches.managers
        self._whole_images = whole_images
        self._arrivals = count()

    def add(self, request: Request) -> None:
        request.arrival = next(self._arrivals)
        insort(self.waiting, request, key=_SORT_KEY)

    def remove(self, request: Request) -> None:
        queue = self.running if request in self.caches else self.waiting
        del queue[bisect_left(queue, request.sort_key, key=_SORT_KEY)]
        self.caches.release(request)
        self.encoder_cache.release(request, len(request.token_ids))

    def requeue(self, request: Request) -> None:
        """Preempts a request. It keeps its tokens, and recomputes them later."""
        self.remove(request)
        insort(self.waiting, request, key=_SORT_KEY)

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget = self.token_budget
        self.encoder_cache.begin_step()

        def run(request: Request) -> None:
            nonlocal budget
            if (end := self._chunk_end(request, budget)) > request.computed:
                chunks.append(Chunk(request, request.computed, end, request.wanted(end)))
                budget -= end - request.computed

        index, preemptions_before = 0, self.preemptions
        while budget > 0 and index < len(self.running):
            request = self.running[index]
            if self.caches.grow(request, len(request.token_ids)):
                run(request)
                index += 1
            else:
                self.requeue(self.running[-1])
                self.preemptions += 1

        if self.preemptions > preemptions_before:
            return chunks
        index = 0
        while budget > 0 and index < len(self.waiting) and len(self.running) < self.max_running:
            request = self.waiting[index]
            if self.encoder_cache.is_encoding_for(request):
                index += 1  # it could not start yet, and may soon find its prefix in the cache
                continue
            must_wait = self._runs_whole and chunks and len(request.token_ids) > budget
            if must_wait or not self.caches.admit(request):
                break
            self._start(self.waiting.pop(index))
            run(request)
        return self._with_drafts(chunks, max(budget, 0))

    def advance(self, chunk: Chunk, rejected: int = 0) -> None:
        """Records that a chunk was computed, and that the request has taken its output.

        The last `rejected` positions held rejected drafts.
        """
        request = chunk.request
        self.caches.advance(request, chunk.end, kept=chunk.end - rejected)
        if request.prompt.images:
            self.encoder_cache.release(request, request.computed)

    def _chunk_end(self, request: Request, budget: int) -> int:
        end = len(request.token_ids)
        if not self._runs_whole and end > request.computed + 1:
            end = self.caches.chunk_end(request, min(end, request.computed + budget))
        if request.prompt.images:
            end = _outside_images(request, end) if self._whole_images else end
            end = self.encoder_cache.reserve(request, request.computed, end)
        return end

    def _with_drafts(self, chunks: list[Chunk], budget: int) -> list[Chunk]:
        """Drafts get only the tokens and the memory that nobody needs."""
        for index, (request, start, end, _) in enumerate(chunks):
            if request.drafts and end == len(request.token_ids):
                reach = end + self.caches.most_drafts(request, min(len(request.drafts), budget))
                while reach > end and not self.caches.grow(request, reach):
                    reach -= 1
                if reach > end and self.caches.save(request):
                    chunks[index] = Chunk(request, start, reach, request.wanted(reach))
                    budget -= reach - end
        return chunks

    def _start(self, request: Request) -> None:
        insort(self.running, request, key=_SORT_KEY)
        if request.cached_tokens is None:
            request.admitted_at, request.cached_tokens = time.monotonic(), request.computed
            self.cache_queries += len(request.token_ids) if self.caches.prefix_caching else 0
            self.cache_hits += request.computed


def _outside_images(request: Request, end: int) -> int:
    """A chunk stops before an image that it would cut, or takes all of one that it starts with.

    It may start inside one, after a cache hit: those keys were made with the whole image in sight.
    """
    for image in request.prompt.images_within(end, end):
        return image.start if image.start > request.computed else image.end
    return end
