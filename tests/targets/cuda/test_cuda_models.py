"""Whole cuda packages against transformers."""

import pytest

from aotpack.builder.conformance.model_checks import check_model
from aotpack.runtime.package import Package
from aotpack.targets.cuda.run.executor import CudaExecutor
from support.checkpoints import TEXT_MODELS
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
