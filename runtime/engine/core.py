"""The engine's step: schedule, run the model, update, and then a slice of the vision tower."""

import logging
import time
from collections.abc import Iterable, Sequence
from functools import partial

from aotpack.runtime.engine import long_rope
from aotpack.runtime.engine.caches.allocation import allocate_caches
from aotpack.runtime.engine.caches.sizing import Needs, size_cache
from aotpack.runtime.engine.draft_model import DraftModel, DraftModelProposer
from aotpack.runtime.engine.model_runner import ModelRunner, Outcome
from aotpack.runtime.engine.request import Request
from aotpack.runtime.engine.scheduler import Chunk
from aotpack.runtime.engine.spec_decode import SpecDecoder
from aotpack.runtime.engine.tower import Tower, time_slice
from aotpack.runtime.errors import AotpackError, EngineError
from aotpack.runtime.outputs.results import Stats
from aotpack.runtime.package import Package
from aotpack.runtime.package.manifest import two_way_tokens
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import Executor

logger = logging.getLogger("aotpack")


class Engine:
    """Only `stats` is thread-safe. `EngineThread` makes every other call."""

    def __init__(
        self,
        executor: Executor,
        package: Package,
        options: EngineOptions,
        draft: DraftModel | None = None,
    ) -> None:
        self.executor, self._draft = executor, draft
        model, needs = package.manifest["model"], Needs.of(executor, package.manifest, options)
        draft_needs = Needs.of(draft.executor, draft.package.manifest, options) if draft else None
        size = size_cache(options, needs, model["max_model_len"], draft_needs)
        self.max_model_len = size.max_model_len
        self.caches = allocate_caches(needs, size, options)
        self.runner = ModelRunner(executor, package, self.caches)
        self.tower = Tower(self.runner.encoder_cache, partial(self.runner.programs.begin, "vision"))
        self.scheduler = long_rope.scheduler_class(model)(
            self.caches,
            self.runner.encoder_cache,
            token_budget=options.max_num_batched_tokens,
            max_running=size.max_running,
            whole_images=bool(two_way_tokens(model)),
        )
        proposer = None
        if draft and draft_needs and size.draft:
            caches = allocate_caches(draft_needs, size.draft, options)
            proposer = DraftModelProposer(draft, caches, package, self.scheduler)
        self.spec_decoder = SpecDecoder(
            options.speculative_config, self.caches.can_go_back, proposer
        )
        self.requests: set[Request] = set()
        self._unreported: list[Request] = []  # whose new tokens wait for the next step's launch
        self._prompt_tokens = self._generation_tokens = 0

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.requests.add(request)
            self.scheduler.add(request)

    def abort(self, requests: Iterable[Request]) -> None:
        for request in self.requests.intersection(requests):
            self._remove(request)

    def step(self) -> None:
        self.spec_decoder.before_step()
        chunks = self.scheduler.schedule()
        started = time.monotonic()
        outcomes = self.runner.run(chunks, meanwhile=self._report)
        self._update(chunks, outcomes)
        if self.tower.cache.awaited:
            self._run_tower(chunks, time.monotonic() - started)

    def close(self) -> None:
        self.tower.close()
        if self._draft:
            self._draft.executor.close()
        self.executor.close()

    def stats(self) -> Stats:
        scheduler, pages = self.scheduler, self.caches.pools[:1]
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            total_blocks=sum(pool.size for pool in pages),
            free_blocks=sum(pool.free for pool in pages),
            steps=self.runner.steps,
            preemptions=scheduler.preemptions,
            prompt_tokens=self._prompt_tokens,
            generation_tokens=self._generation_tokens,
            prefix_cache_queries=scheduler.cache_queries,
            prefix_cache_hits=scheduler.cache_hits,
            encoded_images=self.tower.encoded_images,
            drafts=self.spec_decoder.drafts,
            draft_tokens=self.spec_decoder.draft_tokens,
            accepted_tokens_per_pos=tuple(self.spec_decoder.accepted_per_pos),
        )

    def _update(self, chunks: Sequence[Chunk], outcomes: Sequence[Outcome]) -> None:
        for chunk, new_tokens in zip(chunks, outcomes, strict=True):
            request = chunk.request
            if isinstance(new_tokens, Exception):
                self.caches.forget(request)
                self._fail(request, new_tokens)
                continue
            old_length = len(request.token_ids) - new_tokens
            self._generation_tokens += new_tokens
            if (new_tokens or request.finished) and old_length == len(request.prompt.token_ids):
                self._prompt_tokens += old_length
            rejected = self.spec_decoder.update(chunk, new_tokens, len(self.scheduler.running))
            self.scheduler.advance(chunk, rejected)
            if request.finished:
                self._remove(request)
            if self.runner.programs.can_launch and not request.finished:
                self._unreported.append(request)
            else:
                request.report()

    def _report(self) -> None:
        """Turns the last step's tokens into text, while the device takes the next."""
        for request in self._unreported:
            if request in self.requests:
                request.report()
        self._unreported.clear()

    def _run_tower(self, chunks: Sequence[Chunk], step_seconds: float) -> None:
        self._report()
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        failures = self.tower.run(time_slice(step_seconds, tokens, self.scheduler.token_budget))
        for request, error in failures.items():
            self._fail(request, error)

    def _fail(self, request: Request, error: Exception) -> None:
        self._remove(request)
        if not isinstance(error, AotpackError):
            logger.error("A request failed.", exc_info=error)
            error = EngineError(f"the request failed: {type(error).__name__}: {error}")
        request.fail(error)

    def _remove(self, request: Request) -> None:
        self.scheduler.remove(request)
        self.spec_decoder.remove(request)
        self.tower.drop_unwanted()
        self.requests.remove(request)
