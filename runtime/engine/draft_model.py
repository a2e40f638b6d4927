"""Drafts tokens with a small model, which has caches of its own."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from aotpack.runtime.engine import draft_policy
from aotpack.runtime.engine.caches.coordinator import Caches
from aotpack.runtime.engine.draft_policy import MAX_DRAFTING_REQUESTS, DraftPolicy
from aotpack.runtime.engine.draft_request import DraftRequest
from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.model_runner import ModelRunner, Outcome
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
        self, model: DraftModel, caches: Caches, main: Package, scheduler: Scheduler
    ) -> None:
        self.runner = ModelRunner(model.executor, model.package, caches)
        self.caches = caches
        self._scheduler = scheduler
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
                self._update(chunk, outcome)
        for request in drafting:
            request.report()

    def remove(self, target: Request) -> None:
        """A preempted request is not removed, as its caches here are still good."""
        self._given_up.discard(target)
        if request := self._requests.pop(target, None):
            self.caches.release(request)

    def _running_if_quiet(self) -> Sequence[Request]:
        """Nobody, if the next step has a prompt to read or a large batch."""
        scheduler, running = self._scheduler, self._scheduler.running
        may_admit = scheduler.waiting and len(running) < scheduler.max_running
        if may_admit or len(running) > MAX_DRAFTING_REQUESTS:
            return ()
        has_prompt = any(each.computed + 1 < len(each.prompt.token_ids) for each in running)
        return () if has_prompt else running

    def _begin(self, target: Request, longest: int, policy: DraftPolicy) -> DraftRequest | None:
        if not isinstance(target, Generation) or target.prompt.images or target in self._given_up:
            return None
        length = len(target.token_ids)
        longest = min(longest, target.room - 1, self._max_length - length)
        longest = self._scheduler.caches.most_drafts(target, longest)
        if longest < 1 or not (request := self._follow(target)):
            return None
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

    def _follow(self, target: Generation) -> DraftRequest | None:
        """None if its last drafts have yet to be checked, or if there is no room for it."""
        if not (request := self._requests.get(target)):
            request = self._requests[target] = DraftRequest(target, self._main_vocab_size)
        if request.computed >= len(target.token_ids) == request.confirmed:
            return None
        kept = request.follow_target()
        if request not in self.caches:
            return request if self.caches.admit(request) else None
        self.caches.advance(request, request.computed, kept)
        return request

    def _schedule(self, drafting: Sequence[DraftRequest]) -> list[Chunk]:
        """A request that is far behind gets one chunk, so that its answer does not stall."""
        chunks, budget = [], self._scheduler.token_budget
        for request in drafting:
            if request.finished:
                continue
            start, length = request.computed, len(request.token_ids)
            end = self.caches.chunk_end(request, min(length, start + budget))
            has_chunk = (
                end > start
                and self.caches.grow(request, end)
                and (end <= request.confirmed or self.caches.save(request))
            )
            if has_chunk:
                chunks.append(Chunk(request, start, end, request.wanted(end)))
                budget -= end - start
            request.finished = not has_chunk or end < length
        return chunks

    def _update(self, chunk: Chunk, outcome: Outcome) -> None:
        request = chunk.request
        assert isinstance(request, DraftRequest)
        if isinstance(outcome, Exception):
            self._give_up(request, outcome)
        elif chunk.end <= request.confirmed:
            self.caches.advance(request, chunk.end, kept=chunk.end)
        else:  # the caches learn of guesses once `_follow` knows which were right
            request.computed = chunk.end

    def _give_up(self, request: DraftRequest, error: Exception) -> None:
        if not isinstance(error, RequestError):  # a grammar's own, which may quote the request
            logger.warning("A request goes on without drafts, as the draft model failed: %s", error)
        self.caches.forget(request)
        self.remove(request.target)
        self._given_up.add(request.target)
        request.finished = True
