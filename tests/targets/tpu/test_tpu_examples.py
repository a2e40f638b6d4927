"""The examples that build on the tpu target's StableHLO."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from aotpack.builder import build
from aotpack.builder.conformance import check_model, check_ops
from aotpack.cli.main import main
from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.package import Package

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples"
ONE_BUCKET = {"token_buckets": "512", "encoder_buckets": "256"}


def run(*command, **keywords):
    result = subprocess.run(command, capture_output=True, text=True, **keywords)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    """Installs the example in a temporary folder, from a copy, as pip builds in the source."""
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLES / "plugins/pjrt_target", folder / "source")
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--target", folder / "site"]
    run(sys.executable, "-m", "pip", "install", *flags, source)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "site")
        yield "pjrt-example"


def test_the_plugin_builds_a_verified_package(plugin, checkpoint, tmp_path):
    path = tmp_path / "model.pkg"
    build(
        checkpoint("llama"), target=plugin, weights="bf16", output=path, target_options=ONE_BUCKET
    )
    manifest = Package.open(path).manifest
    assert [variant["status"] for variant in manifest["verification"]["variants"]] == ["executed"]
    assert not any(name.startswith("tpu/") for name in manifest["members"])
    with LLM(path) as llm:
        (result,) = llm.generate("Hello", SamplingParams(max_tokens=3, ignore_eos=True))
    assert len(result.token_ids) == 3


@pytest.mark.slow
def test_the_plugin_equals_transformers_in_every_way(plugin, checkpoint, tmp_path):
    source, path = checkpoint("qwen3"), tmp_path / "model.pkg"
    check_model(build(source, target=plugin, weights="f32", output=path), source)


@pytest.mark.slow
def test_the_plugin_passes_each_op_case(plugin):
    check_ops(target=plugin, weights="f32", target_options=ONE_BUCKET)


@pytest.fixture(scope="module")
def torch_xla_python():
    """Makes the example's environment as its README does, unless it is there."""
    prefix = Path(os.environ.get("AOTPACK_TORCH_XLA_ENV") or ROOT / ".venv-torch-xla")
    if not prefix.exists():
        if not shutil.which("micromamba"):
            pytest.skip("needs micromamba, or AOTPACK_TORCH_XLA_ENV")
        specification = EXAMPLES / "torch_xla/environment.yml"
        run("micromamba", "create", "--yes", "--prefix", prefix, "--file", specification)
    return prefix / "bin/python"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "weights", "tolerance"), [("qwen2", "f32", 2e-4), ("qwen3", "int8", 0.05)]
)
def test_torch_xla_runs_an_unpacked_package(
    torch_xla_python, tpu_package, name, weights, tolerance, tmp_path
):
    path = tpu_package(name, weights, token_buckets="16,512")
    prompt = "A prompt of more tokens than the smallest bucket has, and than one block has. " * 2
    with LLM(path, device="cpu") as llm:
        params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=1)
        (expected,) = llm.generate(prompt, params)
    assert len(expected.prompt_token_ids) > 32

    assert CliRunner().invoke(main, ["unpack", str(path), str(tmp_path)]).exit_code == 0
    command = [torch_xla_python, EXAMPLES / "torch_xla/generate.py", tmp_path, prompt]
    result = json.loads(run(*command, "--max-tokens=4", env=os.environ | {"PJRT_DEVICE": "CPU"}))
    assert result["token_ids"] == expected.token_ids
    np.testing.assert_allclose(result["logprobs"], expected.outputs[0].logprobs, atol=tolerance)
