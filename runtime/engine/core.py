"""The engine's step."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from aotpack.runtime.engine.batch import decoder_inputs, image_inputs
from aotpack.runtime.engine.block_pool import BlockPool
from aotpack.runtime.engine.cache_size import size_cache
from aotpack.runtime.engine.encoder_cache import EncoderCache
from aotpack.runtime.engine.request import Request
from aotpack.runtime.engine.scheduler import Chunk, Scheduler
from aotpack.runtime.errors import AotpackError, EngineError
from aotpack.runtime.manifest import ModelSpec
from aotpack.runtime.options import EngineOptions
from aotpack.runtime.outputs import Stats
from aotpack.runtime.targets import Array, Executor

ENCODER_CACHE_BYTES = 256 << 20

logger = logging.getLogger("aotpack")


class Engine:
    """Not safe for threads, but for `stats`: `EngineThread` is its only caller."""

    def __init__(self, executor: Executor, model: ModelSpec, options: EngineOptions) -> None:
        self.executor = executor
        self.model = model
        blocks, self.max_model_len = size_cache(options, executor, model["max_model_len"])
        executor.allocate_cache(blocks)
        row_bytes = 4 * model["vision"]["feature_width"] if "vision" in model else 1
        self.scheduler = Scheduler(
            BlockPool(blocks),
            EncoderCache(ENCODER_CACHE_BYTES // row_bytes, options.max_num_batched_tokens),
            block_size=executor.block_size,
            token_budget=options.max_num_batched_tokens,
            max_running=options.max_num_seqs,
            prefix_caching=options.enable_prefix_caching,
        )
        self.requests: set[Request] = set()
        self._steps = self._prompt_tokens = self._generation_tokens = self._encoded_images = 0

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            request.is_long = self._is_long(request)
            self.requests.add(request)
            self.scheduler.add(request)

    def abort(self, requests: Iterable[Request]) -> None:
        for request in self.requests.intersection(requests):
            self._retire(request)

    def step(self) -> None:
        if chunks := [chunk for chunk in self.scheduler.schedule() if self._encode_images(chunk)]:
            self._update(chunks, self._execute(chunks))

    def stats(self) -> Stats:
        scheduler = self.scheduler
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            total_blocks=scheduler.pool.size,
            free_blocks=scheduler.pool.free,
            steps=self._steps,
            preemptions=scheduler.preemptions,
            prompt_tokens=self._prompt_tokens,
            generation_tokens=self._generation_tokens,
            prefix_cache_queries=scheduler.cache_queries,
            prefix_cache_hits=scheduler.cache_hits,
            encoded_images=self._encoded_images,
        )

    def _encode_images(self, chunk: Chunk) -> bool:
        """Whether the chunk can run. An image that cannot be encoded fails only its request."""
        request = chunk.request
        for image in request.prompt.images_within(chunk.start, chunk.end):
            entry = self.scheduler.encodings.entry(request, image)
            if entry.features is None:
                try:
                    entry.features = np.hstack(self.executor.run("vision", image.tower_inputs()))
                except Exception as error:
                    self._fail(request, error)
                    return False
                self._encoded_images += 1
        return True

    def _execute(self, chunks: Sequence[Chunk]) -> Array:
        inputs = decoder_inputs(chunks, self.model)
        if vision := self.model.get("vision"):
            inputs |= image_inputs(chunks, self.scheduler.encodings, vision["feature_width"])
        self._steps += 1
        return self.executor.run("decoder", inputs)[0]

    def _update(self, chunks: Sequence[Chunk], output: Array) -> None:
        row = 0
        for chunk in chunks:
            self.scheduler.advance(chunk)
            if count := chunk.end - chunk.first_wanted:
                self._deliver(chunk.request, output[row : row + count])
                row += count

    def _deliver(self, request: Request, rows: Array) -> None:
        length = len(request.token_ids)
        try:
            request.consume(rows)
        except Exception as error:
            # What made this request fail may be in its blocks, so nobody may reuse them.
            for block in request.blocks:
                self.scheduler.pool.forget(block)
            self._fail(request, error)
            return
        self._generation_tokens += len(request.token_ids) - length
        if request.computed == length == len(request.prompt.token_ids):
            self._prompt_tokens += length

        if request.finished:
            self._retire(request)
        elif request.is_long != self._is_long(request):
            # Every cached key was turned by the short context's frequencies.
            request.is_long, request.block_hashes = True, []
            self.scheduler.requeue(request)
        request.report()

    def _is_long(self, request: Request) -> bool:
        threshold = self.model["long_context_after"]
        return threshold is not None and len(request.token_ids) > threshold

    def _fail(self, request: Request, error: Exception) -> None:
        """Whatever goes wrong in one request's own work ends that request alone."""
        self._retire(request)
        if not isinstance(error, AotpackError):
            logger.error("A request failed.", exc_info=error)
            error = EngineError(f"the request failed: {type(error).__name__}: {error}")
        request.fail(error)

    def _retire(self, request: Request) -> None:
        self.scheduler.remove(request)
        self.requests.remove(request)
