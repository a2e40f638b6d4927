"""The engine's step: schedule, run the model, update."""

import logging
from collections.abc import Iterable, Sequence

from aotpack.runtime.engine import long_rope
from aotpack.runtime.engine.block_pool import BlockPool
from aotpack.runtime.engine.cache_size import allocate_cache, allocate_draft_cache, soft_limit
from aotpack.runtime.engine.draft_model import DraftModel, DraftModelProposer
from aotpack.runtime.engine.model_runner import ModelRunner, Outcome
from aotpack.runtime.engine.request import Request
from aotpack.runtime.engine.scheduler import Chunk
from aotpack.runtime.engine.spec_decode import SpecDecoder
from aotpack.runtime.errors import AotpackError, EngineError
from aotpack.runtime.outputs.results import Stats
from aotpack.runtime.package import Package
from aotpack.runtime.package.tasks import is_recurrent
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
        manifest, recurrent = package.manifest, is_recurrent(package.manifest)
        cache = allocate_cache(executor, manifest, options, draft.executor if draft else None)
        self.executor, self._draft = executor, draft
        self.max_model_len = cache.max_model_len
        self.runner = ModelRunner(executor, package, options.max_num_batched_tokens)
        self.scheduler = long_rope.scheduler_class(manifest["model"])(
            BlockPool(cache.blocks, soft_limit(executor, options) if cache.blocks else None),
            self.runner.encoder_cache,
            block_size=executor.block_size if cache.blocks else None,
            token_budget=options.max_num_batched_tokens,
            max_running=cache.slots,
            prefix_caching=options.enable_prefix_caching and not recurrent,
        )
        proposer = None
        if draft:
            blocks = allocate_draft_cache(draft.executor, cache.blocks * executor.block_size)
            pool = BlockPool(blocks, soft_limit(draft.executor, options))
            proposer = DraftModelProposer(draft, pool, package, self.scheduler)
        self.spec_decoder = SpecDecoder(options.speculative_config, recurrent, proposer)
        self.requests: set[Request] = set()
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
        outcomes = self.runner.run(chunks)
        self._update(chunks, outcomes)

    def close(self) -> None:
        if self._draft:
            self._draft.executor.close()
        self.executor.close()

    def stats(self) -> Stats:
        scheduler = self.scheduler
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            total_blocks=scheduler.pool.size,
            free_blocks=scheduler.pool.free,
            steps=self.runner.steps,
            preemptions=scheduler.preemptions,
            prompt_tokens=self._prompt_tokens,
            generation_tokens=self._generation_tokens,
            prefix_cache_queries=scheduler.cache_queries,
            prefix_cache_hits=scheduler.cache_hits,
            encoded_images=self.runner.encoded_images,
            drafts=self.spec_decoder.drafts,
            draft_tokens=self.spec_decoder.draft_tokens,
            accepted_tokens_per_pos=tuple(self.spec_decoder.accepted_per_pos),
        )

    def _update(self, chunks: Sequence[Chunk], outcomes: Sequence[Outcome]) -> None:
        for chunk, new_tokens in zip(chunks, outcomes, strict=True):
            request = chunk.request
            if isinstance(new_tokens, Exception):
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
            request.report()

    def _fail(self, request: Request, error: Exception) -> None:
        for block in request.blocks:  # the cause may be in them, so nobody may reuse them
            self.scheduler.pool.evict(block)
        self._remove(request)
        if not isinstance(error, AotpackError):
            logger.error("A request failed.", exc_info=error)
            error = EngineError(f"the request failed: {type(error).__name__}: {error}")
        request.fail(error)

    def _remove(self, request: Request) -> None:
        self.scheduler.remove(request)
        self.spec_decoder.remove(request)
        self.requests.remove(request)
