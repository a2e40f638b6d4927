"""Holds a package to transformers in each of the ways that the engine can take a request."""

import random
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from aotpack.builder.capture.programs import capture_programs
from aotpack.builder.lowering.backend import Backend
from aotpack.builder.progress import Progress
from aotpack.builder.quantization.forms import Forms
from aotpack.builder.quantization.quantize import quantize_graphs
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.verify.again import source_of
from aotpack.builder.verify.check import rounding_of
from aotpack.builder.verify.reference import Reference, load_reference
from aotpack.runtime import LLM, CompletionOutput, RequestOutput, SamplingParams
from aotpack.runtime.engine.request import Request
from aotpack.runtime.engine.scheduler import Chunk
from aotpack.runtime.package import Package
from aotpack.runtime.package.cache_groups import cache_groups
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.replay import has_experts, over_tokens, recorded_limit
from aotpack.runtime.targets import can_go_back, open_executor

NEW_TOKENS = 20
_PARAMS = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=5)


def check_model(path: Path, model: str | Path, *, device: str | None = None) -> None:
    """Raises AssertionError unless the package, built from `model`, gives its log-probabilities.

    The limit is the one that verification sets for the variant that `device` runs.
    """
    package, limit = Package.open(path), limit_on(path, device)
    reference = rounded_reference(package, source_of(package, model))
    prompts = prompts_for(path, device)
    for way, outputs in five_ways(path, prompts, device).items():
        squares = []
        for prompt, output in zip(prompts, outputs, strict=True):
            logits = _logits_as_generated(reference, package, prompt, output.token_ids)
            rows = zip(output.top_logprobs, logits.log_softmax(-1), logits.std(-1), strict=True)
            squares += [
                np.mean([float((value - row[token]) / spread) ** 2 for token, value in top.items()])
                for top, row, spread in rows
            ]
        error = over_tokens(np.array(squares), has_experts(package))
        assert error <= limit, f"{way}: the error is {error:.3g}, and the limit {limit}"


def limit_on(path: Path, device: str | None) -> float:
    with LLM(path, device=device, max_model_len=1) as llm:
        return recorded_limit(Package.open(path), llm.device)


def rounded_reference(package: Package, checkpoint: Checkpoint) -> Reference:
    manifest, progress = package.manifest, Progress()
    weights, graphs = manifest["weights"], capture_programs(checkpoint)
    # With the ops that the build had: the least change in arithmetic gives another calibration.
    Backend(manifest["target"], weights, manifest["target_options"], progress).prepare(graphs)
    quantize_graphs(graphs, checkpoint, weights, progress, Forms.of(package))
    reference = load_reference(checkpoint)
    reference.round_weights(rounding_of(graphs))
    return reference


def _logits_as_generated(
    reference: Reference, package: Package, prompt: list[int], answer: list[int]
) -> torch.Tensor:
    ids = torch.tensor([prompt + answer[:-1]])
    logits = reference.logits({"input_ids": ids})
    # Until a sequence passes LongRoPE's threshold, its tokens come from the short frequencies.
    if len(prompt) <= (threshold := package.manifest["model"]["long_context_after"] or 0):
        logits[:threshold] = reference.logits({"input_ids": ids[:, :threshold]})
    return logits[len(prompt) - 1 :]


def prompts_for(path: Path, device: str | None = None) -> list[list[int]]:
    """Random ones that end before, at and past the end of a block."""
    block_size, _ = _block_sizes(path, device)
    vocab_size, rng = Package.open(path).manifest["model"]["vocab_size"], random.Random(0)
    lengths = (1, block_size, block_size + 24, block_size + 64)
    return [[rng.randrange(vocab_size * 3 // 4) for _ in range(length)] for length in lengths]


def five_ways(
    path: Path, prompts: Sequence[list[int]], device: str | None = None
) -> dict[str, list[CompletionOutput]]:
    """The greedy outputs for `prompts`, by the name of the way. Each way is shown to happen."""
    length = max(map(len, prompts)) + NEW_TOKENS
    options: dict[str, Any] = {"device": device, "max_model_len": length}
    package, results = Package.open(path), {}
    with LLM(path, enable_prefix_caching=False, **options) as llm:
        results["alone"] = [llm.generate(prompt, _PARAMS)[0] for prompt in prompts]
    with LLM(path, **options) as llm:
        results["batched"] = llm.generate(prompts, _PARAMS)
        assert llm.stats().steps < 2 * NEW_TOKENS
        again = llm.generate(prompts[::-1], _PARAMS)[::-1]
        is_caching = can_go_back(package, llm._frontend.engine.executor)
        results["cached" if is_caching else "in used slots"] = again
        assert any(result.num_cached_tokens for result in again) == is_caching
    with LLM(path, max_num_batched_tokens=7, threads=3, **options) as llm:
        results["chunked"] = llm.generate(prompts, _PARAMS)
    # All start at once, or the last would only queue.
    options |= {"max_num_batched_tokens": sum(map(len, prompts)), "threads": 1}
    is_plain = [group["kind"] for group in cache_groups(package.manifest)] == ["full"]
    results["preempted"] = (_short_of_blocks if is_plain else _put_back)(path, prompts, options)
    return {way: [result.outputs[0] for result in outputs] for way, outputs in results.items()}


def _short_of_blocks(
    path: Path, prompts: Sequence[list[int]], options: dict[str, Any]
) -> list[RequestOutput]:
    block_size, block_bytes = _block_sizes(path, options["device"])
    # Room for the prompts, but not for all of their answers.
    tight = sum(-(-len(prompt) // block_size) for prompt in prompts) * block_bytes
    with LLM(path, kv_cache_memory=tight, **options) as llm:
        results = llm.generate(prompts, _PARAMS)
        stats = llm.stats()
    assert stats.preemptions and stats.free_blocks == stats.total_blocks
    return results


def _put_back(
    path: Path, prompts: Sequence[list[int]], options: dict[str, Any]
) -> list[RequestOutput]:
    """State and windows do not grow, so a shortage may never come. Two requests are preempted by
    hand."""
    with LLM(path, **options) as llm:
        scheduler, preempted = llm._frontend.engine.scheduler, list[Request]()
        schedule = scheduler.schedule

        def preempt_and_schedule() -> list[Chunk]:
            if llm.stats().steps == NEW_TOKENS // 2:
                preempted.extend(scheduler.running[-2:])
                for request in preempted:
                    scheduler.requeue(request)
            return schedule()

        with mock.patch.object(scheduler, "schedule", preempt_and_schedule):
            results = llm.generate(prompts, _PARAMS)
    assert preempted
    return results


def _block_sizes(path: Path, device: str | None) -> tuple[int, int]:
    options = EngineOptions(device=device).for_executor()
    with closing(open_executor(Package.open(path), options)) as executor:
        return executor.block_size, executor.block_bytes
