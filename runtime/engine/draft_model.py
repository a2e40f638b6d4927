"""Drafts tokens with a small model, which has a KV cache of its own."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from aotpack.runtime.engine import draft_policy
from aotpack.runtime.engine.block_pool import BlockPool, hash_blocks
from aotpack.runtime.engine.draft_policy import MAX_DRAFTING_REQUESTS, DraftPolicy
from aotpack.runtime.engine.draft_request import DraftRequest
from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.model_runner import ModelRunner
from aotpack.runtime.engine.request import Request
from aotpack.runtime.engine.scheduler import Chunk, Scheduler
from aotpack.runtime.errors import RequestError
from aotpack.runtime.package import Package
from aotpack.runtime.targets import Executor

logger = logging.getLogger("aotpack")


class DraftModel(NamedTuple):
    executor: Executor
    package: Package


class DraftModelProposer:
    """It reads a request's tokens only when it is about to draft, so a busy engine pays nothing."""

    def __init__(
        self, model: DraftModel, pool: BlockPool, main: Package, scheduler: Scheduler
    ) -> None:
        self.runner = ModelRunner(model.executor, model.package, encoder_budget=0)
        self.pool = pool
        self._scheduler = scheduler
        self._block_size = model.executor.block_size
        self._relative_cost = draft_policy.relative_cost(model.package, main)
        spec = model.package.manifest["model"]
        self._vocab_size = spec["vocab_size"]
        self._main_vocab_size = main.manifest["model"]["vocab_size"]
        self._max_length = min(spec["max_model_len"], spec["long_context_after"] or 2**31)
        self._requests: dict[Request, DraftRequest] = {}
        self._given_up: set[Request] = set()

    def propose(self, longest: int) -> None:
        """Gives the running requests their drafts for the next step."""
        if not (running := self._running_if_quiet()):
            return
        policy = DraftPolicy(len(running), self._relative_cost)
        longest = min(longest, self._scheduler.token_budget // len(running) - 1)
        drafting = [each for target in running if (each := self._begin(target, longest, policy))]
        while chunks := self._schedule(drafting):
            for chunk, outcome in zip(chunks, self.runner.run(chunks), strict=True):
                chunk.request.computed = chunk.end
                if isinstance(outcome, Exception):
                    self._give_up(chunk.request, outcome)
        for request in drafting:
            request.report()

    def remove(self, target: Request) -> None:
        """A preempted request is not removed, as its blocks here are still good."""
        self._given_up.discard(target)
        if request := self._requests.pop(target, None):
            self.pool.release(request.blocks)

    def _running_if_quiet(self) -> Sequence[Request]:
        """Nobody, if the next step has a prompt to read or a large batch."""
        scheduler, running = self._scheduler, self._scheduler.running
        may_admit = scheduler.waiting and len(running) < scheduler.max_running
        if may_admit or len(running) > MAX_DRAFTING_REQUESTS:
            return ()
        return running if all(each.computed + 1 == len(each.token_ids) for each in running) else ()

    def _begin(self, target: Request, longest: int, policy: DraftPolicy) -> DraftRequest | None:
        if not isinstance(target, Generation) or target.prompt.images or target in self._given_up:
            return None
        length = len(target.token_ids)
        if (longest := min(longest, target.room - 1, self._max_length - length)) < 1:
            return None
        if not (request := self._requests.get(target)):
            request = self._requests[target] = DraftRequest(target, self._main_vocab_size)
        request.follow_target()
        if self._scheduler.prefix_caching:
            self._use_prefix_cache(request)
        behind, answered = (
            request.token_ids[request.computed :],
            length - len(target.prompt.token_ids),
        )
        if not (
            policy.is_worth_drafting(request.hit_rate)
            and policy.is_worth_catching_up(len(behind), answered, target.room)
            and max(behind) < self._vocab_size
        ):
            return None
        request.begin_draft(longest, policy)
        return request

    def _use_prefix_cache(self, request: DraftRequest) -> None:
        """Takes a new request's cached prefix, or offers the blocks that an old one has filled."""
        size = self._block_size
        if not request.blocks:
            hashes = hash_blocks(request.target, request.first_wanted // size, size)
            request.blocks = self.pool.allocate(0, self.pool.cached_prefix(hashes)) or []
            request.computed = len(request.blocks) * size
        if request.hashed_blocks < (full := request.computed // size):
            hashes = hash_blocks(request.target, full, size)
            for index in range(request.hashed_blocks, full):
                self.pool.cache_block(request.blocks[index], hashes[index])
            request.hashed_blocks = full

    def _schedule(self, drafting: Sequence[DraftRequest]) -> list[Chunk]:
        """A request that is far behind gets one chunk, so that its answer does not stall."""
        chunks, budget = [], self._scheduler.token_budget
        for request in drafting:
            if request.finished:
                continue
            end = min(len(request.token_ids), request.computed + budget)
            has_chunk = end > request.computed and self._grow(request, end)
            if has_chunk:
                chunks.append(Chunk(request, request.computed, end, request.wanted(end)))
                budget -= end - request.computed
            request.finished = not has_chunk or end < len(request.token_ids)
        return chunks

    def _grow(self, request: Request, tokens: int) -> bool:
        missing = -(-tokens // self._block_size) - len(request.blocks)
        blocks = self.pool.allocate(max(0, missing))
        request.blocks += blocks or []
        return blocks is not None

    def _give_up(self, request: Request, error: Exception) -> None:
        assert isinstance(request, DraftRequest)
        if not isinstance(error, RequestError):  # a grammar's own, which may quote the request
            logger.warning("A request goes on without drafts, as the draft model failed: %s", error)
        for block in request.blocks:  # the cause may be in them, so nobody may reuse them
            self.pool.evict(block)
        self.remove(request.target)
        self._given_up.add(request.target)
        request.finished = True
