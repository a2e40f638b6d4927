"""Whole cuda packages on an NVIDIA GPU, against transformers."""

import numpy as np
import pytest

from aotpack.builder.conformance import check_model, check_pooling_model
from aotpack.runtime import LLM, SamplingParams
from aotpack.targets.cuda.run.executor import CudaExecutor
from support.checkpoints import TEXT_MODELS
from support.vision_checkpoints import VISION_MODELS

pytestmark = [
    pytest.mark.device,
    pytest.mark.skipif(not CudaExecutor.find_device(), reason="no NVIDIA GPU"),
]


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        *((name, "f16") for name in TEXT_MODELS),
        *((name, "int8") for name in VISION_MODELS),
        ("qwen3", "int8"),
        ("gemma2", "bf16"),
        ("qwen3_vl_moe", "bf16"),
        ("llama", "int4"),
        ("qwen3_moe", "int4"),
        ("mamba2", "f16"),
        ("qwen3_next", "int8"),
        ("qwen3_5", "bf16"),
    ],
)
def test_a_model_equals_transformers_in_every_way(name, weights, checkpoint, package, caplog):
    """Its build is verified on the GPU too, with an image if it takes one."""
    check_model(package(name, weights, "cuda"), checkpoint(name), device="cuda")
    assert "without CUDA graphs" not in caplog.text


@pytest.mark.parametrize(
    ("name", "weights"),
    [("bert_reranker", "int8"), ("xlm_roberta_embedder", "int4"), ("qwen3_embedder", "f16")],
)
def test_a_pooling_model_equals_transformers_in_every_way(name, weights, checkpoint, package):
    check_pooling_model(package(name, weights, "cuda"), checkpoint(name), device="cuda")


@pytest.mark.parametrize("speculation", [None, {"method": "ngram", "num_speculative_tokens": 3}])
def test_tokens_drawn_on_the_gpu_are_those_drawn_on_the_host(speculation, package):
    """A request that asks for logprobs is drawn on the host. Here both kinds share their steps."""
    prompts = [[5 + i, 6, 7] * 4 for i in range(6) for _ in range(2)]
    params = [
        SamplingParams(temperature=heat, top_p=0.9, seed=i, max_tokens=60, logprobs=logprobs)
        for i, heat in enumerate([0, 0.05, 0.1, 0.2, 0.5, 1])  # the cooler repeat, and get drafts
        for logprobs in (None, 0)
    ]
    with LLM(package("qwen3", "f16", "cuda"), speculative_config=speculation) as llm:
        answers = [result.outputs[0].token_ids for result in llm.generate(prompts, params)]
        assert bool(llm.stats().draft_tokens) == bool(speculation)
    assert answers[::2] == answers[1::2] and len(set(map(tuple, answers))) == 6


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_padded_prompts_get_the_logits_that_they_get_unpadded(name, package):
    """Also in steps with no more tokens than requests, which ONNX Runtime may take for decode."""
    path, rng = package(name, "f16", "cuda"), np.random.default_rng(0)
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=1)
    with LLM(path, max_num_seqs=63, enable_prefix_caching=False) as llm:
        for lengths in ([2], [8], [9, 1], [2] * 5, [1] * 16 + [2], [3] * 21, [2] * 63, [300, 70]):
            prompts = [rng.integers(100, size=length).tolist() for length in lengths]
            for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
                logits = llm.logits([*prompt, *[0] * 64])[len(prompt) - 1]  # too many to pad
                (token,), (logprob,) = result.outputs[0].token_ids, result.outputs[0].logprobs
                expected = logits[token] - np.logaddexp.reduce(logits)
                assert abs(logprob - expected) < 0.02 * logits.std()
