"""Whole cuda packages against transformers."""

import numpy as np
import pytest

from aotpack.builder import build
from aotpack.builder.conformance.model_checks import check_model
from aotpack.builder.conformance.pooling_checks import check_pooling_model
from aotpack.builder.errors import VerificationError
from aotpack.builder.verify.yardstick import ERROR_LIMITS
from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.package import Package
from aotpack.targets.cuda.build.lowerings import LOWERINGS
from aotpack.targets.cuda.run.executor import CudaExecutor
from support import reference
from support.checkpoints import TEXT_MODELS
from support.pictures import noise, user
from support.reference import SMOLLM
from support.vision_checkpoints import VISION_MODELS

QUICK = [("qwen2", "f16"), ("qwen3_vl_moe", "int8")]
SLOW = [
    ("qwen3", "int8"),
    ("gemma2", "bf16"),
    *((name, "f16") for name in TEXT_MODELS),
    *((name, weights) for name in VISION_MODELS for weights in ("f16", "bf16", "int8")),
    ("llama", "int4"),
    ("mamba2", "f16"),
    ("qwen3_next", "int8"),
]


@pytest.mark.parametrize(
    ("name", "weights"),
    [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW if case not in QUICK)],
)
def test_the_check_route_equals_transformers_in_every_way(name, weights, checkpoint, package):
    check_model(package(name, weights, "cuda"), checkpoint(name), device="cpu")


@pytest.mark.parametrize("name", ["qwen3", pytest.param(SMOLLM, marks=pytest.mark.slow)])
def test_a_build_is_verified_and_records_by_what(name, package):
    record = Package.open(package(name, "int8", "cuda")).manifest["verification"]
    (variant,) = record["variants"]
    assert variant["status"] == ("executed" if CudaExecutor.find_device() else "by proxy")
    assert 0 < variant["compilation_error"] < variant["limit"]
    assert record["kl_divergence"] < 0.01


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("bert_reranker", "int8"),
        pytest.param("xlm_roberta_embedder", "int4", marks=pytest.mark.slow),
        pytest.param("qwen3_embedder", "f16", marks=pytest.mark.slow),
    ],
)
def test_a_pooling_model_equals_transformers_in_every_way(name, weights, checkpoint, package):
    check_pooling_model(package(name, weights, "cuda"), checkpoint(name), device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", VISION_MODELS)
def test_images_that_are_cut_across_steps_give_transformers_answer(name, checkpoint, package):
    messages = user("Two:", noise(64, 160), "and", noise(170, 100), "of other sizes.")
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
    with LLM(package(name, "f16", "cuda"), device="cpu", max_num_batched_tokens=11) as llm:
        (result,) = llm.chat(messages, params)
    ids, inputs = reference.processed(checkpoint(name), messages)
    tokens, logprobs = reference.greedy(checkpoint(name), ids, params.max_tokens, **inputs)
    assert result.token_ids == tokens
    np.testing.assert_allclose(result.logprobs, logprobs, atol=ERROR_LIMITS["float16"])


@pytest.mark.parametrize(
    ("op", "argument", "wrong"),
    [("paged_attention", "window", 0), ("gated_activation", "kind", "relu")],
)
def test_a_corrupt_lowering_fails_verification(
    op, argument, wrong, checkpoint, monkeypatch, tmp_path
):
    right = LOWERINGS[op]
    monkeypatch.setitem(LOWERINGS, op, lambda *a, **k: right(*a, **k | {argument: wrong}))
    with pytest.raises(VerificationError, match="verification failed"):
        build(checkpoint("qwen2"), target="cuda", output=tmp_path / "wrong.pkg")
    assert not list(tmp_path.iterdir())


@pytest.mark.device
@pytest.mark.parametrize(
    ("name", "weights"),
    [
        *QUICK,
        ("gemma2", "bf16"),
        (SMOLLM, "int8"),
        ("llama", "int4"),
        ("mamba2", "f16"),
        ("qwen3_next", "int8"),
    ],
)
def test_an_nvidia_gpu_equals_transformers_in_every_way(name, weights, checkpoint, package, caplog):
    device = CudaExecutor.find_device() or pytest.skip("no NVIDIA GPU")
    check_model(package(name, weights, "cuda"), checkpoint(name), device=device)
    assert "without CUDA graphs" not in caplog.text
