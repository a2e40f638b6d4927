"""Whole cuda packages on an NVIDIA GPU, against transformers."""

import pytest

from aotpack.builder.conformance import check_model, check_pooling_model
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
