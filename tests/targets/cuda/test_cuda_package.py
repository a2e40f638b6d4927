"""What a cuda package holds, and how it loads."""

import re
import sys
import zipfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

from aotpack.builder.conformance.op_cases import CASES
from aotpack.builder.conformance.op_checks import CompiledCases
from aotpack.builder.conformance.recurrent_cases import RECURRENT_CASES
from aotpack.runtime import LLM
from aotpack.runtime.errors import OptionError, PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.replay import replay
from aotpack.targets.cuda.run import gpu
from aotpack.targets.cuda.run.executor import CudaExecutor
from aotpack.targets.cuda.run.gpu import ort
from aotpack.targets.cuda.run.refusals import require_runnable


@pytest.fixture
def path(package):
    return package("qwen3", "int8", "cuda")


def graph_of(package, program="decoder"):
    return onnx.load_model_from_string(bytes(package.view(f"cuda/{program}.onnx"))).graph


def test_the_decoder_is_made_of_fused_ops_and_asks_for_no_shape(path):
    counts = Counter(node.op_type for node in graph_of(Package.open(path)).node)
    fused = ("PagedAttention", "MatMulNBits", "RMSNormRotary", "SwiGLU")
    assert [counts[op] for op in fused] == [2, 9, 4, 2]
    assert counts["SkipSimplifiedLayerNormalization"] == 4
    assert not counts.keys() & {"Shape", "Gemm", "MatMul"}


def test_weights_are_external_and_a_tied_one_is_stored_once(path):
    package = Package.open(path)
    tensors = graph_of(package).initializer
    assert all(t.external_data for t in tensors if not t.name.startswith("constant_"))
    assert [list(t.dims) for t in tensors].count([512, 4, 32]) == 1


@pytest.mark.parametrize(("name", "tokens"), [("grouped_attention", 256), ("wide_attention", 128)])
def test_a_block_holds_whole_tiles_of_flash_attention(name, tokens, tmp_path):
    cases = CompiledCases([name], tmp_path / "case.pkg", target="cuda", weights="f16")
    assert cases.package.manifest["target_settings"]["block_size"] == tokens


@pytest.mark.parametrize(
    "weights", ["int8", *(pytest.param(w, marks=pytest.mark.slow) for w in ("f16", "bf16", "int4"))]
)
def test_onnx_runtime_accepts_each_whole_file(weights, package, tmp_path):
    """It checks schemas, types and shapes before it looks for kernels, which a CPU may lack."""
    CompiledCases([*CASES, *RECURRENT_CASES], tmp_path / "a.pkg", target="cuda", weights=weights)
    for path in (tmp_path / "a.pkg", package("qwen3_vl_moe", weights, "cuda")):
        with zipfile.ZipFile(path) as archive:
            archive.extractall(tmp_path)
    files = list(tmp_path.glob("cuda/*.onnx"))
    assert len(files) == len(CASES) + len(RECURRENT_CASES) + 2
    for file in files:
        try:
            ort.InferenceSession(file, providers=["CPUExecutionProvider"], enable_fallback=0)
        except ort.capi.onnxruntime_pybind11_state.NotImplemented as error:
            assert re.search("Could not find an implementation|Failed to find kernel", str(error))


def test_a_package_of_the_first_layout_still_runs():
    """On the GPU, if there is one."""
    package = Package.open(Path(__file__).parents[2] / "fixtures" / "format-1-cuda.pkg")
    assert package.manifest["target_settings"]["layout_version"] == 1
    assert "recorded logits" in replay(package, CudaExecutor.find_device() or "cpu")


@pytest.mark.parametrize(("weights", "groups"), [("int8", 1), ("int4", 2)])
def test_int4_experts_have_an_even_number_of_groups(weights, groups, tmp_path):
    """The CUDA kernel misreads the zero points of others. The first `down` has 20 inputs."""
    cases = CompiledCases(["experts"], tmp_path / "case.pkg", target="cuda", weights=weights)
    graph = graph_of(cases.package, "experts")
    scales = next(node for node in graph.node if node.op_type == "QMoE").input[6]
    assert next(t.dims for t in graph.initializer if t.name == scales) == [7, 128, groups]


@pytest.mark.parametrize(
    ("layout", "weights", "inner", "is_refused"),
    [
        (1, "int4", 192, True),
        (2, "int4", 192, True),
        (1, "int4", 200, False),
        (1, "int8", 192, False),
        (3, "int4", 192, False),
    ],
)
@pytest.mark.parametrize(("op", "up"), [("fused_moe", "gate_up"), ("routed_experts", "up")])
def test_a_gpu_refuses_int4_experts_that_were_not_padded(
    op, up, layout, weights, inner, is_refused
):
    matrices = {up: [4 * inner, 128], "down": [256, inner]}
    arguments = {name: {"shape": shape, "format": weights} for name, shape in matrices.items()}
    settings = {"layout_version": layout, "activations": "float16"}
    package = SimpleNamespace(
        name="old.pkg",
        manifest={"target_settings": settings, "programs": ["decoder"], "ops": [op]},
        json=lambda _: {"nodes": [{"op": op, "arguments": arguments}]},
    )
    with pytest.raises(PackageError, match="Build it again") if is_refused else nullcontext():
        require_runnable(package, SimpleNamespace(driver=SimpleNamespace(capability=(9, 0))))


@pytest.mark.parametrize(
    ("gpus", "device", "error", "message"),
    [
        (0, None, PackageError, r"NVIDIA's driver, or pass --device cpu"),
        (2, "cuda:2", OptionError, "last GPU, cuda:1"),
        (1, "cuda:x", OptionError, "none of cuda, cuda:N and cpu"),
    ],
)
def test_a_missing_device_is_named_and_nothing_falls_back(
    gpus, device, error, message, path, monkeypatch
):
    monkeypatch.setattr(gpu, "has_provider", lambda: True)
    monkeypatch.setattr(gpu, "count_gpus", lambda: gpus)
    with pytest.raises(error, match=message):
        LLM(path, device=device)


@pytest.mark.parametrize(
    ("system", "advice"),
    [("linux", r'pip install "\.\[cuda\]" in a clone of aotpack'), ("darwin", "Use a Linux host")],
)
def test_an_onnxruntime_without_cuda_gets_advice_that_suits_the_host(system, advice, monkeypatch):
    monkeypatch.setattr(gpu, "has_provider", lambda: False)
    monkeypatch.setattr(sys, "platform", system)
    with pytest.raises(PackageError, match=f"{advice}, or pass --device cpu"):
        gpu.open_gpu(None)
