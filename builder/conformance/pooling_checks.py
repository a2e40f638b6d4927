"""Holds an embedder or a classifier to transformers in each way that the engine can take a text."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from aotpack.builder.conformance.model_checks import limit_on, rounded_reference
from aotpack.builder.verify.again import source_of
from aotpack.builder.verify.pooled import PooledCase
from aotpack.runtime import LLM
from aotpack.runtime.engine.request import Prompt
from aotpack.runtime.package import Package
from aotpack.runtime.replay import has_experts
from aotpack.runtime.targets import Array, can_go_back

_LENGTHS = (1, 2, 16, 33, 70, 5, 300)


def check_pooling_model(path: Path, model: str | Path, *, device: str | None = None) -> None:
    """Raises AssertionError unless the package, built from `model`, gives its embeddings or scores.

    The limit is the one that verification sets for the variant that `device` runs.
    """
    package = Package.open(path)
    checkpoint, prompts = source_of(package, model), texts_for(path)
    assert checkpoint.pooling
    case = PooledCase([Prompt(prompt) for prompt in prompts], checkpoint.pooling)
    expected, limit = case.expected(rounded_reference(package, checkpoint)), limit_on(path, device)
    for way, result in pooled_ways(path, prompts, device).items():
        error = case.error(torch.from_numpy(result), expected, has_experts(package))
        assert error <= limit, f"{way}: the error is {error:.3g}, and the limit {limit}"


def texts_for(path: Path) -> list[list[int]]:
    """Random ones of mixed length. They avoid the low ids, where a padding token would be."""
    model, rng = Package.open(path).manifest["model"], random.Random(0)
    ids = range(model["vocab_size"] // 4, model["vocab_size"] * 3 // 4)
    return [rng.choices(ids, k=min(length, model["max_model_len"])) for length in _LENGTHS]


def pooled_ways(
    path: Path, prompts: Sequence[list[int]], device: str | None = None
) -> dict[str, Array]:
    """The results before the activation, by the name of the way. Each way is shown to happen."""
    package = Package.open(path)
    manifest = package.manifest
    spec, is_decoder = manifest["model"]["pooling"], "decoder" in manifest["programs"]
    options: dict[str, Any] = {"device": device, "max_model_len": max(map(len, prompts))}

    def pool(llm: LLM, prompts: Sequence[list[int]]) -> Array:
        result: Array = getattr(llm, spec["task"])(prompts, use_activation=False)
        return result

    results = {}
    with LLM(path, enable_prefix_caching=False, **options) as llm:
        results["alone"] = np.concatenate([pool(llm, [prompt]) for prompt in prompts])
    with LLM(path, **options) as llm:
        results["batched"] = pool(llm, prompts)
        assert llm.stats().steps < len(prompts)
        is_caching = is_decoder and can_go_back(package, llm._frontend.engine.executor)
        if is_caching and spec["method"] == "last":
            results["cached"] = pool(llm, prompts)
            assert llm.stats().prefix_cache_hits
    if is_decoder:
        with LLM(path, max_num_batched_tokens=7, threads=3, **options) as llm:
            results["chunked"] = pool(llm, prompts)
    return results
