"""The engine's step."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import cast

import numpy as np

from aotpack.runtime.engine.block_pool import BlockPool
from aotpack.runtime.engine.cache_size import allocate_cache
from aotpack.runtime.engine.encoder_cache import EncoderCache
from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.input_batch import (
    decoder_inputs,
    encoder_inputs,
    image_inputs,
    state_inputs,
)
from aotpack.runtime.engine.model_runner import DrawTokens, deliver
from aotpack.runtime.engine.pooling import finish_poolings
from aotpack.runtime.engine.request import Request
from aotpack.runtime.engine.scheduler import Chunk, Scheduler
from aotpack.runtime.engine.topk_topp_sampler import sample_tokens
from aotpack.runtime.errors import AotpackError, EngineError, PackageError
from aotpack.runtime.outputs.results import Stats
from aotpack.runtime.package import Package
from aotpack.runtime.package.tasks import is_recurrent, main_program, step_inputs
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.params.speculation import parse_speculative_config
from aotpack.runtime.targets import Array, Executor, SamplingExecutor

ENCODER_CACHE_BYTES = 256 << 20

logger = logging.getLogger("aotpack")


class Engine:
    """Not safe for threads, but for `stats`: `EngineThread` is its only caller."""

    def __init__(self, executor: Executor, package: Package, options: EngineOptions) -> None:
        self.executor = executor
        self._package, manifest = package, package.manifest
        self.model = model = manifest["model"]
        self._program, self._input_names = main_program(manifest), step_inputs(manifest)
        self._has_head = "head" in manifest["programs"]
        cache = allocate_cache(executor, manifest, options)
        self.max_model_len = cache.max_model_len
        row_bytes = 4 * model["vision"]["feature_width"] if "vision" in model else 1
        self.scheduler = Scheduler(
            BlockPool(cache.blocks),
            EncoderCache(ENCODER_CACHE_BYTES // row_bytes, options.max_num_batched_tokens),
            block_size=executor.block_size if cache.blocks else None,
            token_budget=options.max_num_batched_tokens,
            max_running=cache.slots,
            prefix_caching=options.enable_prefix_caching and not is_recurrent(manifest),
        )
        self._draw_tokens: DrawTokens = sample_tokens
        if getattr(executor, "can_sample", False):
            self._draw_tokens = cast(SamplingExecutor, executor).sample
        self.speculation = parse_speculative_config(options.speculative_config)
        if self.speculation and is_recurrent(manifest):
            logger.info("Speculation is off, as recurrent state cannot go back to before a draft.")
            self.speculation = None
        self._accepted = [0] * (self.speculation.num_speculative_tokens if self.speculation else 0)
        self._drafts = self._draft_tokens = 0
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
            drafts=self._drafts,
            draft_tokens=self._draft_tokens,
            accepted_tokens_per_pos=tuple(self._accepted),
        )

    def _encode_images(self, chunk: Chunk) -> bool:
        """Whether the chunk can run. An image that cannot be encoded fails only its request."""
        request = chunk.request
        for image in request.prompt.images_within(chunk.start, chunk.end):
            entry = self.scheduler.encodings.entry(request, image)
            if entry.features is None:
                try:
                    entry.features = np.hstack(self._run("vision", image.tower_inputs()))
                except PackageError:
                    raise  # which is no fault of this image
                except Exception as error:
                    self._fail(request, error)
                    return False
                self._encoded_images += 1
        return True

    def _execute(self, chunks: Sequence[Chunk]) -> Array:
        if self._program == "encoder":
            inputs = encoder_inputs(chunks, with_types="token_types" in self._input_names)
        else:
            inputs = decoder_inputs(chunks, self.model)
        if "state_slots" in self._input_names:
            inputs |= state_inputs(chunks)
        if vision := self.model.get("vision"):
            inputs |= image_inputs(chunks, self.scheduler.encodings, vision["feature_width"])
        self._steps += 1
        return self._run(self._program, inputs)[0]

    def _run(self, program: str, inputs: Mapping[str, Array]) -> list[Array]:
        """The executor may read weights from the package's file, which others can write to."""
        self._package.check_unchanged()
        outputs = self.executor.run(program, inputs)
        self._package.check_unchanged()
        return outputs

    def _update(self, chunks: Sequence[Chunk], output: Array) -> None:
        lengths = [len(chunk.request.token_ids) for chunk in chunks]
        failures = deliver(chunks, output, self._draw_tokens)
        if pooling := self.model.get("pooling"):
            ended = [c.request for c in chunks if c.request.finished]
            head = partial(self._run, "head") if self._has_head else None
            failures |= finish_poolings(ended, pooling, head)
        for chunk, length in zip(chunks, lengths, strict=True):
            if chunk.request in failures:
                self._fail(chunk.request, failures[chunk.request])
            else:
                self._settle(chunk, length)

    def _settle(self, chunk: Chunk, length: int) -> None:
        """`length` is the request's, before the step."""
        request = chunk.request
        new = len(request.token_ids) - length
        drafted, accepted = max(chunk.end - length, 0), max(new - 1, 0)
        self.scheduler.advance(chunk, rejected=drafted - accepted)
        self._generation_tokens += new
        if (new or request.finished) and length == len(request.prompt.token_ids):
            self._prompt_tokens += length
        if new and self.speculation and isinstance(request, Generation):
            self._speculate(request, drafted, accepted)

        if request.finished:
            self._retire(request)
        elif request.is_long != self._is_long(request):
            # Every cached key was turned by the short context's frequencies.
            request.is_long, request.block_hashes = True, []
            self.scheduler.requeue(request)
        request.report()

    def _speculate(self, request: Generation, drafted: int, accepted: int) -> None:
        self._drafts += drafted > 0
        self._draft_tokens += drafted
        for position in range(accepted):
            self._accepted[position] += 1
        request.propose_drafts(len(self.scheduler.running))
        if (threshold := self.model["long_context_after"]) and len(request.token_ids) <= threshold:
            del request.drafts[threshold - len(request.token_ids) :]

    def _is_long(self, request: Request) -> bool:
        threshold = self.model["long_context_after"]
        return threshold is not None and len(request.token_ids) > threshold

    def _fail(self, request: Request, error: Exception) -> None:
        for block in request.blocks:  # the cause may be in them, so nobody may reuse them
            self.scheduler.pool.forget(block)
        self._retire(request)
        if not isinstance(error, AotpackError):
            logger.error("A request failed.", exc_info=error)
            error = EngineError(f"the request failed: {type(error).__name__}: {error}")
        request.fail(error)

    def _retire(self, request: Request) -> None:
        self.scheduler.remove(request)
        self.requests.remove(request)
