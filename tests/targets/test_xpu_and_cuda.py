"""What holds alike for the two targets that hand a graph to a library."""

import logging
import os
import pkgutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch

from aotpack.builder import build
from aotpack.builder.conformance import check_pooling_model
from aotpack.builder.conformance.op_case import CACHE_TOKENS
from aotpack.builder.conformance.op_cases import CASES, make_case
from aotpack.builder.conformance.op_checks import TOLERANCES, CompiledCases, reference_steps
from aotpack.builder.errors import VerificationError
from aotpack.builder.verify.tolerance import ERROR_LIMITS
from aotpack.builder.weights import Weight
from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.errors import PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import find_target, open_executor
from aotpack.targets.xpu.run import ir
from support import reference
from support.clips import encoded, noisy_frames, video
from support.pictures import noise, user
from support.vision_checkpoints import VISION_MODELS

WIDEST = {"xpu": "f32", "cuda": "f16"}
LOGPROB_TOLERANCES = {"xpu": 2e-4, "cuda": ERROR_LIMITS["float16"]}
LIBRARIES = {
    "xpu": ("openvino", "OPENVINO_TELEMETRY_OPTOUT"),
    "cuda": ("onnxruntime", "ORT_DISABLE_TELEMETRY"),
}

RUN_AND_LIST_LIBRARIES = """
import os, sys
from aotpack.runtime import LLM

path, library, switch = sys.argv[1:]

class Watcher:
    def find_spec(self, name, *_):
        assert name != library or os.environ[switch] == "1"

sys.meta_path.insert(0, Watcher())
with LLM(path, device="cpu") as llm:
    llm.logits([5, 6])
print(*sorted({"openvino", "torch", "transformers", "onnxruntime", "jax"} & set(sys.modules)))
"""


@pytest.fixture(params=["xpu", "cuda"])
def target(request):
    return request.param


@pytest.fixture
def path(package, target):
    return package("qwen3", "int8", target)


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("bert_reranker", "int8"),
        pytest.param("xlm_roberta_embedder", "int4", marks=pytest.mark.slow),
        pytest.param("qwen3_embedder", None, marks=pytest.mark.slow),
    ],
)
def test_a_pooling_model_equals_transformers_in_every_way(
    target, name, weights, checkpoint, package
):
    path = package(name, weights or WIDEST[target], target)
    check_pooling_model(path, checkpoint(name), device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", VISION_MODELS)
def test_images_cut_across_steps_give_transformers_answer(target, name, checkpoint, package):
    messages = user("Two:", noise(64, 160), "and", noise(170, 100), "of other sizes.")
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
    with LLM(package(name, WIDEST[target], target), device="cpu", max_num_batched_tokens=11) as llm:
        (result,) = llm.chat(messages, params)
    ids, inputs = reference.processed(checkpoint(name), messages)
    tokens, logprobs = reference.greedy(checkpoint(name), ids, params.max_tokens, **inputs)
    assert result.token_ids == tokens
    np.testing.assert_allclose(result.logprobs, logprobs, atol=LOGPROB_TOLERANCES[target])


@pytest.mark.slow
def test_a_video_gives_the_answer_that_it_does_on_cpu(target, package):
    messages = user(video(encoded(noisy_frames(9, 90, 60), 2)), "and", noise(170, 100))
    params, results = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0), []
    for form, device in ((("f32", "cpu"), None), ((WIDEST[target], target), "cpu")):
        with LLM(package("qwen2_5_vl", *form), device=device, max_num_batched_tokens=11) as llm:
            results += llm.chat(messages, params)
    expected, result = results
    assert result.token_ids == expected.token_ids
    np.testing.assert_allclose(result.logprobs, expected.logprobs, atol=LOGPROB_TOLERANCES[target])


@pytest.mark.parametrize(
    ("op", "argument", "wrong"),
    [("paged_attention", "window", 0), ("gated_activation", "kind", "relu")],
)
def test_a_corrupt_lowering_fails_verification(
    target, op, argument, wrong, checkpoint, monkeypatch, tmp_path
):
    lowerings = pkgutil.resolve_name(find_target(target).lowerings)
    right = lowerings[op]
    monkeypatch.setitem(lowerings, op, lambda *a, **k: right(*a, **k | {argument: wrong}))
    with pytest.raises(VerificationError, match="verification failed"):
        build(checkpoint("qwen2"), target=target, output=tmp_path / "wrong.pkg")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("target", "weights"), [*WIDEST.items(), ("xpu", "f16")])
def test_what_earlier_requests_left_in_the_cache_does_not_leak(target, weights, tmp_path):
    name = "grouped_attention"
    cases = CompiledCases([name], tmp_path / "case.pkg", target=target, weights=weights)
    case, tolerance = make_case(name, weights), TOLERANCES[cases.variants[0].arithmetic]
    options = EngineOptions(device="cpu").for_executor()
    with closing(open_executor(cases.package, options)) as executor:
        size = executor.block_size
        blocks = CACHE_TOKENS // size
        executor.allocate_cache(blocks)
        poison = {key: x.numpy() * np.nan for key, x in case.draw(CACHE_TOKENS).items()}
        paging = {
            "query_starts": np.arange(blocks + 1, dtype=np.int32)[:, None] * size,
            "context_lengths": np.full((blocks, 1), size, np.int32),
            "block_table": np.arange(blocks, dtype=np.int32)[:, None],
        }
        executor.run(name, poison | paging)
        for inputs, expected in reference_steps(case, size):
            results = executor.run(name, inputs)
            np.testing.assert_allclose(results, expected, rtol=tolerance, atol=tolerance)


def wide_values(case):
    """Each passes float16's end, or its last whole number, on the way."""
    op, x = case.graph.add_op, case.floats("x", 24, spread=400)
    positions = op("to_float", 2, x=case.integers("positions", 2, 100_000))
    shifted = op("add", 2, x=positions, other=Weight.of("shift", torch.tensor([1.0, 3.0])))
    doubled = op("mul", 2, x=shifted, other=Weight.of("two", torch.tensor([2.0, 2.0])))
    squares = op("reduce_runs", 1, x=op("mul", 24, x=x, other=x), run=24, kind="sum")
    root = op("pointwise", 1, function="pow", x=squares, y=scalar(-0.5), z=None)
    return [
        op("pointwise", 1, function="sin", x=case.graph.add_columns(doubled, 1, 2), y=None, z=None),
        op("mul", 24, x=x, other=op("take_columns", 24, x=root, sources=[0] * 24)),
    ]


def scalar(value):
    return Weight.of(repr(value), torch.tensor([float(value)]))


def test_cuda_keeps_what_leads_from_a_primitive_or_to_one_in_float32(tmp_path, monkeypatch):
    monkeypatch.setitem(CASES, "wide", wide_values)
    cases = CompiledCases(["wide"], tmp_path / "case.pkg", target="cuda", weights="f16")
    cases.check("wide", *cases.variants)


def test_xpu_marks_what_leads_from_a_primitive_or_to_one_as_float32(tmp_path, monkeypatch):
    """Its check route is all float32, so only the marks tell what a GPU would do."""

    def with_an_activation(case):
        y = case.floats("y", 24)
        return [*wide_values(case), case.graph.add_op("activation", 24, x=y, kind="tanh")]

    monkeypatch.setitem(CASES, "wide", with_an_activation)
    cases = CompiledCases(["wide"], tmp_path / "case.pkg", target="xpu", weights="f16")
    cases.check("wide", *cases.variants)
    nodes = ir.read_model(ir.ov.Core(), cases.package, "wide").get_ops()
    unmarked = [x for x in nodes if not any("DisablePrecision" in key for key in x.rt_info)]
    assert {x.get_type_name() for x in unmarked} == {"Parameter", "Result", "Tanh"}


def test_a_second_build_has_the_same_members(target, path, checkpoint, tmp_path):
    again = build(checkpoint("qwen3"), target=target, output=tmp_path / "again.pkg", verify=False)
    assert Package.open(again).manifest["members"] == Package.open(path).manifest["members"]


@pytest.mark.slow
def test_processes_that_order_sets_differently_build_the_same_bytes(target, checkpoint, tmp_path):
    script = "from aotpack.cli.main import main; main()"
    command = [sys.executable, "-c", script, "build", checkpoint("qwen3_next"), "--no-verify"]
    for seed in "12":
        options = ["--target", target, "--output", tmp_path / seed]
        subprocess.run(command + options, env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_the_check_route_says_what_it_is(path, caplog):
    with caplog.at_level(logging.WARNING, "aotpack"), LLM(path, device="cpu") as llm:
        assert llm.device == "cpu"
    assert "check route" in caplog.text


def test_a_newer_layout_asks_for_an_upgrade(path):
    package = Package.open(path)
    package.manifest["target_settings"]["layout_version"] = 99
    with pytest.raises(PackageError, match="Upgrade aotpack"):
        LLM(package, device="cpu")


def test_running_loads_only_its_own_library_and_switches_its_telemetry_off(target, path):
    library, switch = LIBRARIES[target]
    environment = {name: value for name, value in os.environ.items() if name != switch}
    command = [sys.executable, "-c", RUN_AND_LIST_LIBRARIES, path, library, switch]
    assert subprocess.check_output(command, env=environment, text=True).split() == [library]
