"""Whole xpu packages against transformers."""

import numpy as np
import pytest

from aotpack.builder import VerificationError, build
from aotpack.builder.conformance.model_checks import NEW_TOKENS, check_model, five_ways, prompts_for
from aotpack.runtime.package import Package
from aotpack.targets.xpu.run.executor import XpuExecutor
from support import reference
from support.checkpoints import TEXT_MODELS, edit_tensors, write_text_model
from support.reference import SMOLLM
from support.vision_checkpoints import VISION_MODELS

QUICK = [("qwen2", "f32"), ("qwen3", "int8")]
SLOW = [
    ("gemma2", "f16"),
    *((name, weights) for name in VISION_MODELS for weights in ("f32", "f16", "int8")),
    ("llama", "int4"),
    ("mamba2", "f32"),
    ("qwen3_next", "int8"),
    (SMOLLM, "int8"),
]


@pytest.mark.parametrize(
    ("name", "weights"),
    [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW if case not in QUICK)],
)
def test_the_check_route_equals_transformers_in_every_way(name, weights, checkpoint, package):
    path = package(name, weights, "xpu")
    (variant,) = Package.open(path).manifest["verification"]["variants"]
    assert variant["status"] == ("executed" if XpuExecutor.find_device() else "by proxy")
    check_model(path, checkpoint(name), device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", TEXT_MODELS)
def test_f32_gives_the_tokens_of_transformers_in_every_way(name, checkpoint, package):
    path = package(name, "f32", "xpu")
    prompts = prompts_for(path, "cpu")
    expected = [reference.greedy(checkpoint(name), prompt, NEW_TOKENS) for prompt in prompts]
    for way, outputs in five_ways(path, prompts, "cpu").items():
        for output, (tokens, logprobs) in zip(outputs, expected, strict=True):
            assert output.token_ids == tokens, way
            np.testing.assert_allclose(output.logprobs, logprobs, atol=2e-4, err_msg=way)


@pytest.mark.skipif(bool(XpuExecutor.find_device()), reason="a GPU shows it by running")
def test_a_model_that_overflows_float16_is_refused_by_layer(tmp_path):
    def enlarge(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"] *= 300
        tensors["model.layers.1.mlp.down_proj.weight"] *= 300

    model = edit_tensors(write_text_model("llama", tmp_path / "loud"), enlarge)
    with pytest.raises(VerificationError, match=r"layer model.layers.1.mlp.down_proj .* 65504"):
        build(model, target="xpu", weights="f16", output=tmp_path / "loud.pkg")


@pytest.mark.device
@pytest.mark.parametrize(
    ("name", "weights"),
    [
        *QUICK,
        ("gemma2", "f16"),
        (SMOLLM, "int8"),
        ("llama", "int4"),
        ("mamba2", "f16"),
        ("qwen3_next", "int8"),
    ],
)
def test_an_intel_gpu_equals_transformers_in_every_way(name, weights, checkpoint, package):
    device = XpuExecutor.find_device() or pytest.skip("no Intel GPU")
    check_model(package(name, weights, "xpu"), checkpoint(name), device=device)
