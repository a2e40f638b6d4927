"""Decides which tokens each step computes. It follows vLLM V1's policy, and touches no tensor."""

import time
from bisect import bisect_left, insort
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from aotpack.runtime.engine.block_pool import BlockPool, hash_blocks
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
    """Both queues are sorted by priority and arrival. Each request must fit in the pool alone.

    With no `block_size` there is no cache, as for an encoder. A request then runs whole, and alone
    if it is longer than the budget.
    """

    def __init__(
        self,
        pool: BlockPool,
        encoder_cache: EncoderCache,
        *,
        block_size: int | None,
        token_budget: int,
        max_running: int,
        prefix_caching: bool = True,
    ) -> None:
        self.pool = pool
        self.encoder_cache = encoder_cache
        self.block_size = block_size
        self.token_budget = token_budget
        self.max_running = max_running
        self.prefix_caching = prefix_caching
        self.free_slots: list[int] = []  # of those used so far; each running request holds one
        self.running: list[Request] = []
        self.waiting: list[Request] = []
        self.preemptions = self.cache_queries = self.cache_hits = 0
        self._arrivals = count()

    def add(self, request: Request) -> None:
        request.arrival = next(self._arrivals)
        insort(self.waiting, request, key=_SORT_KEY)

    def remove(self, request: Request) -> None:
        queue = self.waiting if request.slot is None else self.running
        del queue[bisect_left(queue, request.sort_key, key=_SORT_KEY)]
        if request.slot is not None:
            self.free_slots.append(request.slot)
        self.pool.release(request.blocks)
        self.encoder_cache.release(request, len(request.token_ids))
        request.slot, request.blocks, request.computed = None, [], 0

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
            end = len(request.token_ids)
            if self.block_size:
                end = min(end, request.computed + budget)
            if request.prompt.images:
                end = self.encoder_cache.reserve(request, request.computed, end)
            if end > request.computed:
                chunks.append(Chunk(request, request.computed, end, request.wanted(end)))
                budget -= end - request.computed

        index, preemptions_before = 0, self.preemptions
        while budget and index < len(self.running):
            request = self.running[index]
            if self._grow(request, len(request.token_ids)):
                run(request)
                index += 1
            else:
                self.requeue(self.running[-1])
                self.preemptions += 1

        if self.preemptions > preemptions_before:
            return chunks
        while budget > 0 and self.waiting and len(self.running) < self.max_running:
            request = self.waiting[0]
            must_wait = not self.block_size and chunks and len(request.token_ids) > budget
            if must_wait or not self._admit(request):
                break
            run(request)
        return self._with_drafts(chunks, budget)

    def advance(self, chunk: Chunk, rejected: int = 0) -> None:
        """Records that a chunk was computed, and offers the blocks that it filled for reuse.

        The request has taken its output. The last `rejected` positions held rejected drafts.
        """
        request = chunk.request
        request.computed = chunk.end - rejected
        if request.prompt.images:
            self.encoder_cache.release(request, chunk.end)
        if not (self.prefix_caching and self.block_size):
            return
        first, end = chunk.start // self.block_size, request.computed // self.block_size
        if first < end:
            hashes = hash_blocks(request, end, self.block_size)
            for index in range(first, end):
                self.pool.cache_block(request.blocks[index], hashes[index])

    def _with_drafts(self, chunks: list[Chunk], budget: int) -> list[Chunk]:
        """Drafts get only the tokens and the blocks that nobody needs."""
        for index, (request, start, end, _) in enumerate(chunks):
            if request.drafts and end == len(request.token_ids) and self.block_size:
                asked = end + min(len(request.drafts), budget)
                self._grow(request, asked)
                reach = min(asked, len(request.blocks) * self.block_size)
                chunks[index] = Chunk(request, start, reach, request.wanted(reach))
                budget -= reach - end
        return chunks

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size) if self.block_size else 0

    def _grow(self, request: Request, tokens: int) -> bool:
        if (missing := self._blocks_for(tokens) - len(request.blocks)) <= 0:
            return True
        blocks = self.pool.allocate(missing)
        request.blocks += blocks or []
        return blocks is not None

    def _admit(self, request: Request) -> bool:
        if self.block_size and not self._allocate_prompt(request, self.block_size):
            return False
        request.admitted_at = request.admitted_at or time.monotonic()
        request.slot = self.free_slots.pop() if self.free_slots else len(self.running)
        insort(self.running, self.waiting.pop(0), key=_SORT_KEY)
        return True

    def _allocate_prompt(self, request: Request, block_size: int) -> bool:
        """Allocates blocks for all of the request's tokens, so that no prefill is thrown away."""
        reusable = request.first_wanted // block_size if self.prefix_caching else 0
        cached = self.pool.cached_prefix(hash_blocks(request, reusable, block_size))
        blocks = self.pool.allocate(self._blocks_for(len(request.token_ids)) - len(cached), cached)
        if blocks is None:
            return False
        request.blocks, request.computed = blocks, len(cached) * block_size
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
            self.cache_queries += len(request.token_ids) if self.prefix_caching else 0
            self.cache_hits += request.computed
        return True
