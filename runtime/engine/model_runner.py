"""Runs the model on a step's chunks: the vision encoder, the forward pass, sampling or pooling."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

import numpy as np

from aotpack.runtime.engine.encoder_cache import EncoderCache
from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.input_batch import decoder_inputs, encoder_inputs, image_inputs
from aotpack.runtime.engine.pooling import finish_poolings
from aotpack.runtime.engine.request import Request
from aotpack.runtime.engine.scheduler import Chunk
from aotpack.runtime.engine.topk_topp_sampler import sample_tokens
from aotpack.runtime.errors import PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.package.tasks import main_program, step_inputs
from aotpack.runtime.targets import Array, Executor, SamplingExecutor

ENCODER_CACHE_BYTES = 256 << 20

Outcome = int | Exception  # how many tokens a chunk added to its request, or why that failed
_Failures = dict[Request, Exception]
# A completion, the row to sample its next token from, and the drafts in the rows after that.
_Pending = tuple[Generation, int, list[int]]


class ModelRunner:
    """An error in one request's own work fails only that request. Any other stops the engine."""

    def __init__(self, executor: Executor, package: Package, encoder_budget: int) -> None:
        self._executor, self._package, manifest = executor, package, package.manifest
        self._model = model = manifest["model"]
        self._program, self._input_names = main_program(manifest), step_inputs(manifest)
        self._has_head = "head" in manifest["programs"]
        can_sample = getattr(executor, "can_sample", False)
        self._sampler = cast(SamplingExecutor, executor).sample if can_sample else sample_tokens
        row_bytes = 4 * model["vision"]["feature_width"] if "vision" in model else 1
        self.encoder_cache = EncoderCache(ENCODER_CACHE_BYTES // row_bytes, encoder_budget)
        self.steps = self.encoded_images = 0

    def run(self, chunks: Sequence[Chunk]) -> list[Outcome]:
        lengths = {chunk.request: len(chunk.request.token_ids) for chunk in chunks}
        failures: _Failures = {}
        if ready := [chunk for chunk in chunks if self._encode_images(chunk, failures)]:
            self._distribute(ready, self._forward(ready), failures)
        if pooling := self._model.get("pooling"):
            head = partial(self._execute, "head") if self._has_head else None
            failures |= finish_poolings([each for each in lengths if each.finished], pooling, head)
        return [failures.get(each, len(each.token_ids) - old) for each, old in lengths.items()]

    def _encode_images(self, chunk: Chunk, failures: _Failures) -> bool:
        """Returns whether the chunk can run."""
        for image in chunk.request.prompt.images_within(chunk.start, chunk.end):
            entry = self.encoder_cache.entry(chunk.request, image)
            if entry.features is None:
                try:
                    entry.features = np.hstack(self._execute("vision", image.tower_inputs()))
                except PackageError:
                    raise  # this image is not at fault
                except Exception as error:
                    failures[chunk.request] = error
                    return False
                self.encoded_images += 1
        return True

    def _forward(self, chunks: Sequence[Chunk]) -> Array:
        if self._program == "encoder":
            inputs = encoder_inputs(chunks, with_types="token_types" in self._input_names)
        else:
            inputs = decoder_inputs(chunks, self._model, "state_slots" in self._input_names)
        if vision := self._model.get("vision"):
            inputs |= image_inputs(chunks, self.encoder_cache, vision["feature_width"])
        self.steps += 1
        return self._execute(self._program, inputs)[0]

    def _execute(self, program: str, inputs: Mapping[str, Array]) -> list[Array]:
        """The executor may read weights from the package's file, which others can write to."""
        self._package.check_unchanged()
        outputs = self._executor.run(program, inputs)
        self._package.check_unchanged()
        return outputs

    def _distribute(self, chunks: Sequence[Chunk], output: Array, failures: _Failures) -> None:
        """Gives each request its rows of the output, and samples all new tokens in one batch."""
        pending: list[_Pending] = []
        row = 0
        for request, _, end, wanted in chunks:
            first, row = row, row + len(wanted)
            sample_from, length = row, len(request.token_ids)
            if isinstance(request, Generation) and end >= length and request.room > 0:
                drafts = request.drafts[: end - length]
                sample_from -= 1 + len(drafts)
                pending.append((request, sample_from, drafts))
            if first < sample_from:
                try:
                    request.consume(output[first:sample_from])
                except Exception as error:
                    failures[request] = error
        while pending:
            pending = self._sample(pending, output, failures)

    def _sample(self, batch: list[_Pending], logits: Array, failures: _Failures) -> list[_Pending]:
        """Samples one token each. Returns those whose token was their draft, to sample again.

        A draft never decides a token, so speculation changes no answer, greedy or sampled.
        """
        ready, draws, accepted = [], [], []
        for pending in batch:
            if (request := pending[0]) not in failures:
                try:
                    draws.append(request.prepare_draw(logits, pending[1]))
                    ready.append(pending)
                except Exception as error:
                    failures[request] = error
        for (request, row, drafts), token in zip(ready, self._sampler(logits, draws), strict=True):
            try:
                request.append(token)
            except Exception as error:
                failures[request] = error
                continue
            if drafts and token == drafts[0] and not request.finished:
                accepted.append((request, row + 1, drafts[1:]))
        return accepted
