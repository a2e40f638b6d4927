"""Runs the model on a step's chunks: the forward pass, and then sampling or pooling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from aotpack.runtime.engine.caches.coordinator import Caches
from aotpack.runtime.engine.encoder_cache import EncoderCache
from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.input_batch import (
    decoder_inputs,
    encoder_inputs,
    image_inputs,
    lookahead,
)
from aotpack.runtime.engine.pooling import finish_poolings
from aotpack.runtime.engine.programs import Programs
from aotpack.runtime.engine.request import Request
from aotpack.runtime.engine.scheduler import Chunk
from aotpack.runtime.package import Package
from aotpack.runtime.package.tasks import main_program, step_inputs
from aotpack.runtime.targets import Array, Draw, Executor

ENCODER_CACHE_BYTES = 256 << 20

Outcome = int | Exception  # how many tokens a chunk added to its request, or why that failed
_Failures = dict[Request, Exception]
# A completion, the row to sample its next token from, and the drafts in the rows after that.
_Pending = tuple[Generation, int, list[int]]


class ModelRunner:
    """An error in one request's own work fails only that request. Any other stops the engine."""

    def __init__(self, executor: Executor, package: Package, caches: Caches) -> None:
        self.programs = Programs(executor, package)
        self._caches, manifest = caches, package.manifest
        self._model = model = manifest["model"]
        self._program, self._input_names = main_program(manifest), step_inputs(manifest)
        self._has_head = "head" in manifest["programs"]
        row_bytes = 4 * model["vision"]["feature_width"] if "vision" in model else 1
        self.encoder_cache = EncoderCache(ENCODER_CACHE_BYTES // row_bytes)
        self.steps = 0

    def run(
        self, chunks: Sequence[Chunk], meanwhile: Callable[[], None] = lambda: None
    ) -> list[Outcome]:
        """`meanwhile` runs beside a launched step, and must change none of its requests."""
        lengths = {chunk.request: len(chunk.request.token_ids) for chunk in chunks}
        failures: _Failures = {}
        if chunks:
            self._forward(chunks, failures, meanwhile)
        if pooling := self._model.get("pooling"):
            head = partial(self.programs.run, "head") if self._has_head else None
            failures |= finish_poolings([each for each in lengths if each.finished], pooling, head)
        return [failures.get(each, len(each.token_ids) - old) for each, old in lengths.items()]

    def _forward(
        self, chunks: Sequence[Chunk], failures: _Failures, meanwhile: Callable[[], None]
    ) -> None:
        """The chunks whose rows the host reads go first, so that only those are copied back."""
        on_host, on_device = list[Chunk](), list[Chunk]()
        for chunk in chunks:
            is_drawn = self.programs.can_launch and _needs_only_tokens(chunk)
            (on_device if is_drawn else on_host).append(chunk)
        host_rows, draws = sum(len(chunk.wanted) for chunk in on_host), list[Draw]()
        for request, _, _, wanted in on_device:
            draws += cast(Generation, request).plain_draws(host_rows + len(draws), len(wanted))
        self.steps += 1
        inputs = self._inputs(on_host + on_device)
        output, tokens = self.programs.step(self._program, inputs, draws, host_rows, meanwhile)
        self._distribute(on_host, output, failures)
        _take_drawn(on_device, tokens, failures)

    def _inputs(self, chunks: Sequence[Chunk]) -> dict[str, Array]:
        if self._program == "encoder":
            return encoder_inputs(chunks, with_types="token_types" in self._input_names)
        inputs = decoder_inputs(chunks, self._model)
        inputs |= self._caches.program_inputs([chunk.request for chunk in chunks])
        if vision := self._model.get("vision"):
            inputs |= image_inputs(chunks, self.encoder_cache, vision["feature_width"])
        if "lookahead" in self._input_names:
            inputs["lookahead"] = lookahead(chunks)
        return inputs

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
        """Samples one token each. Returns those whose token was their draft, to sample again."""
        ready, draws = [], []
        for pending in batch:
            if (request := pending[0]) not in failures:
                try:
                    draws.append(request.prepare_draw(logits, pending[1]))
                    ready.append(pending)
                except Exception as error:
                    failures[request] = error
        tokens = self.programs.sample(logits, draws)
        return [
            (request, row + 1, drafts[1:])
            for (request, row, drafts), token in zip(ready, tokens, strict=True)
            if _append(request, token, drafts, failures)
        ]


def _needs_only_tokens(chunk: Chunk) -> bool:
    request = chunk.request
    return isinstance(request, Generation) and not request.needs_logits


def _take_drawn(chunks: Sequence[Chunk], tokens: Sequence[int], failures: _Failures) -> None:
    """There is a token for each of the chunks' wanted rows."""
    remaining = iter(tokens)
    for request, _, _, wanted in chunks:
        own = [next(remaining) for _ in wanted]
        for index, token in enumerate(own):
            if not _append(cast(Generation, request), token, request.drafts[index:], failures):
                break


def _append(request: Generation, token: int, drafts: Sequence[int], failures: _Failures) -> bool:
    """Returns whether the next row counts, which it does only if this token was the draft.

    A draft never decides a token, so speculation changes no answer, greedy or sampled.
    """
    try:
        request.append(token)
    except Exception as error:
        failures[request] = error
        return False
    return bool(drafts) and token == drafts[0] and not request.finished
