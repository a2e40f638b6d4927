"""Which kernels run, the rules of graph capture, and memory, on a mock GPU. No number is checked.

`make test-cuda-mock` installs the GPU wheel of onnxruntime apart, and runs these.
"""

import functools
import pickle
import shutil

import pytest

from aotpack.builder import build
from aotpack.builder.conformance.attention_cases import _paged_attention
from aotpack.builder.conformance.op_case import CACHE_TOKENS
from aotpack.builder.conformance.op_cases import CASES, OPTIONAL_CASES, make_case
from aotpack.builder.conformance.op_checks import CompiledCases
from aotpack.builder.conformance.primitive_cases import PRIMITIVE_CASES
from aotpack.runtime.package import Package
from aotpack.targets.cuda.run.decode.policy import WITH_KERNELS
from support.checkpoints import write_text_model
from support.decode_checkpoints import DECODE_MODELS
from support.packages import altered
from support.vision_checkpoints import VISION_MODELS

from .mock.libraries import PROVIDER, build_libraries
from .mock.process import run_scenario

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PROVIDER.exists(), reason="needs .venv-cuda-mock: make test-cuda-mock"),
    pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc, to build the mock"),
]

MIB, GIB = 1 << 20, 1 << 30
QUANTIZED = [
    ("qwen3", "int8"),
    ("qwen3_aligned", "int8"),  # which has our own decode kernels
    ("llama", "int4"),
    ("qwen3_moe", "int4"),
    ("qwen3_vl_moe", "int8"),
    ("qwen3_next", "int8"),
]
MODELS = [
    *QUANTIZED,
    ("gemma2", "bf16"),
    ("gemma3", "f16"),  # which has two cache groups
    ("qwen3_moe", "f16"),
    ("mamba2", "f16"),
]
on_each_gpu = pytest.mark.parametrize("sm", [80, 90, 120], ids="sm_{}".format)
for_each_model = pytest.mark.parametrize(("name", "weights"), MODELS)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return functools.partial(run_scenario, build_libraries(tmp_path_factory.mktemp("cuda_mock")))


@pytest.fixture(scope="module")
def package(package, tmp_path_factory):
    """As if each had been verified with our kernels, unless `ran_on` says otherwise."""

    @functools.cache
    def get(name, weights, target, ran_on=WITH_KERNELS):
        def mark(manifest):
            manifest["verification"]["variants"][0]["ran_on"] = ran_on

        path = tmp_path_factory.mktemp("marked") / f"{name}.pkg"
        return altered(package(name, weights, target), path, mark)

    return get


@pytest.fixture(scope="module")
def served(run, package):
    """served(name, weights, sm) is the record of one run, which several tests read."""

    @functools.cache
    def get(name, weights, sm):
        return run("serve", package(name, weights, "cuda"), name in VISION_MODELS, sm=sm)

    return get


@pytest.fixture(scope="module")
def long_package(tmp_path_factory):
    """A tiny model whose sequences could fill any GPU."""
    folder = tmp_path_factory.mktemp("long")
    checkpoint = write_text_model("llama", folder / "llama", max_position_embeddings=1 << 22)
    build(checkpoint, target="cuda", weights="int8", output=folder / "long.pkg")
    return folder / "long.pkg"


@pytest.fixture
def run_case(run, tmp_path, monkeypatch):
    """Runs the steps of a case that is made of `parts`, and gives what the GPU did."""

    def get(weights, sm, *parts):
        monkeypatch.setitem(CASES, "case", lambda case: [x for part in parts for x in part(case)])
        path, steps_path = tmp_path / "case.pkg", tmp_path / "steps.pickle"
        package = CompiledCases(["case"], path, target="cuda", weights=weights).package
        block_size = package.manifest["target_settings"]["block_size"]
        steps = make_case("case", weights).steps(block_size)
        steps_path.write_bytes(pickle.dumps([{k: x.numpy() for k, x in s.items()} for s in steps]))
        return run("run_case", path, steps_path, CACHE_TOKENS // block_size, sm=sm)

    return get


def expanding(activity):
    """The kernels that write a whole matrix as float16, for cuBLAS to read."""
    return [kernel for kernel in activity.kernels if "dequant" in kernel.lower()]


@on_each_gpu
@pytest.mark.parametrize(("name", "weights"), QUANTIZED)
def test_no_step_of_1_to_512_rows_expands_the_weights(name, weights, sm, served):
    """But for the case that docs/cuda.md names: int8 matrices, on sm_90, from 512 rows."""
    record = served(name, weights, sm)
    steps = {f"prefill of {x.rows}": x for x in record.prefills}
    steps |= {f"decode of {x.requests}": x.again for x in record.decodes}
    steps["mixed"] = record.mixed
    assert all(step.kernels for step in steps.values())
    found = {label: kernels for label, step in steps.items() if (kernels := expanding(step))}
    full_steps = ["prefill of 512", "mixed"] if sm == 90 else []
    for label in found.keys() & full_steps:
        assert found.pop(label) == ["DequantizeInt8InterleavedKernel"]
    assert not found


@on_each_gpu
@pytest.mark.parametrize("bits", [4, 8])
def test_a_product_at_block_size_64_is_seen_to_expand_its_weights(bits, sm, run):
    assert expanding(run("bare_product", bits, 64, 64, sm=sm)) == [f"Dequantize{bits}BitsKernel"]


@on_each_gpu
@for_each_model
def test_no_capture_launch_or_copy_breaks_a_rule(name, weights, sm, served):
    record = served(name, weights, sm)
    activities = [record.start, *record.prefills, record.mixed, record.end]
    activities += [
        x for each in record.decodes for x in (each.first, each.again, each.prompts_only)
    ]
    assert any(activity.captures for activity in activities)
    assert bool(record.mixed.images) == (name in VISION_MODELS)
    assert not {fault for activity in activities for fault in activity.faults}


@pytest.mark.parametrize(("weights", "sm"), [("f16", 90), ("bf16", 120), ("int4", 80)])
@pytest.mark.parametrize("name", PRIMITIVE_CASES)
def test_primitives_and_experts_stay_on_the_gpu_and_can_be_captured(name, weights, sm, run_case):
    """With attention beside them, a step of one token for each request is a decode step."""
    activity = run_case(weights, sm, PRIMITIVE_CASES[name], CASES["wide_attention"])
    assert activity.captures and activity.replays
    assert not activity.faults


@on_each_gpu
def test_sinks_reach_a_kernel(sm, run_case):
    activity = run_case("f16", sm, OPTIONAL_CASES["sinks"])
    assert any("Sink" in kernel for kernel in activity.kernels)
    assert activity.replays and not activity.faults


@on_each_gpu
def test_heads_that_are_too_wide_for_flash_attention_can_be_captured(sm, run_case):
    activity = run_case("f16", sm, functools.partial(_paged_attention, sizes=(4, 2, 512)))
    assert activity.replays and not activity.faults


def test_an_encoders_window_and_bias_are_made_on_the_gpu(run_case):
    activity = run_case("bf16", 90, OPTIONAL_CASES["biased_encoder_attention"])
    assert any("CumSum" in kernel for kernel in activity.kernels)
    assert not activity.faults


def test_the_mock_sees_each_rule_broken(run):
    assert run("break_rules", sm=90).faults == [
        "a copy out of bounds",
        "a host copy during capture",
        "a kernel beside a copy that nobody waited for",
        "a replay of freed memory",
        "a synchronization during capture",
        "an allocation during capture",
        "an invalid launch: grid 1x1x1, block 1024x2x1, 0 shared bytes, of kernel",
        "cuMemAlloc_v2 with no context",
        "the mock lacks cudaMemPoolCreate",
        "work on another stream during capture",
    ]


@on_each_gpu
@for_each_model
def test_a_decode_step_is_one_replay_and_the_sampler(name, weights, sm, served):
    for decode in served(name, weights, sm).decodes:
        replays = decode.again.replays - decode.prompts_only.replays
        launches = decode.again.launches - decode.prompts_only.launches
        assert (replays, launches) == (decode.steps, decode.steps), f"{decode.requests} requests"


@pytest.mark.parametrize(
    ("params", "reads"),
    [({"temperature": 0}, 0), ({"top_k": 20, "top_p": 0.9}, 0), ({"logprobs": 1}, 4)],
)
def test_a_step_is_waited_for_once_and_copies_back_only_logits_that_are_read(
    params, reads, run, package
):
    """The sampler writes its tokens to pinned memory."""
    record = run("steps_with", package("qwen3", "int8", "cuda"), params, sm=90)
    assert (record.replays, record.waits, record.reads) == (4, 4, reads)
    assert not [kernel for kernel in record.kernels if "Sanitize" in kernel]
    assert record.launches == 4 - reads and ("sample_tokens" in record.kernels) == (not reads)


@on_each_gpu
def test_our_kernels_take_the_decode_steps_of_up_to_16_requests(sm, served):
    decodes = served("qwen3_aligned", "int8", sm).decodes
    assert [x.requests for x in decodes if "attention" in x.again.kernels] == list(range(1, 17))


@pytest.mark.parametrize(("sm", "weights"), [(80, "int8"), (120, "int4")])
@pytest.mark.parametrize("name", DECODE_MODELS)
def test_our_kernels_compile_and_launch_for_each_form(name, sm, weights, run, package):
    record = run("steps_with", package(name, weights, "cuda"), {}, sm=sm)
    assert {"embedding", "linear", "attention"} <= set(record.kernels) and not record.faults


@pytest.mark.parametrize(("sm", "room", "is_ours"), [(90, 9, True), (90, 7, False), (75, 9, False)])
def test_our_kernels_need_sm_80_and_room_for_eight_times_the_weights(
    sm, room, is_ours, run, package
):
    path = package("qwen3_aligned", "int8", "cuda")
    free = room * len(Package.open(path).view("cuda/decoder.data"))
    assert ("attention" in run("steps_with_free_memory", path, free, sm=sm).kernels) == is_ours


@pytest.mark.parametrize(
    ("sm", "memory", "is_ours"), [(90, GIB, True), (90, 4 * MIB, False), (75, GIB, False)]
)
def test_a_build_says_whether_it_verifies_our_kernels(sm, memory, is_ours, run, package):
    ran_on = run("variant_of", package("qwen3_aligned", "int8", "cuda"), sm=sm, memory=memory)
    assert ran_on == (WITH_KERNELS if is_ours else "an NVIDIA GPU")


@pytest.mark.parametrize("ran_on", ["an NVIDIA GPU", "the host's CPU (check route)", None])
def test_our_kernels_need_a_build_that_was_verified_with_them(ran_on, run, package):
    record = run("steps_with", package("qwen3_aligned", "int8", "cuda", ran_on), {}, sm=90)
    assert "ReshapeAndCache" in record.kernels and "attention" not in record.kernels


@on_each_gpu
@for_each_model
def test_usual_steps_capture_nothing_after_start_up(name, weights, sm, served):
    record = served(name, weights, sm)
    assert not [decode.requests for decode in record.decodes if decode.first.captures]
    assert not record.mixed.captures
    assert not [prefill.rows for prefill in record.prefills if prefill.captures]


@on_each_gpu
@pytest.mark.parametrize("prompt_logprobs", [None, 0], ids=["last_row", "every_row"])
def test_memory_is_flat_over_rising_prompt_lengths(prompt_logprobs, sm, run, long_package):
    lengths = [*range(2, 512, 5), *range(512, 5000, 700)]
    used = run("rising_prompts", long_package, lengths, prompt_logprobs, sm=sm)
    assert max(used) == used[0]


@on_each_gpu
@pytest.mark.parametrize(("memory", "taken"), [(2 * GIB, 0), (24 * GIB, 0), (24 * GIB, 20 * GIB)])
def test_the_default_cache_takes_most_of_the_free_memory(memory, taken, sm, run, long_package):
    settings = Package.open(long_package).manifest["target_settings"]
    token_bytes = sum(2 * 2 * x["heads"] * x["head_dim"] for x in settings["layers"]["decoder"])
    record = run("fill_the_device", long_package, taken, sm=sm, memory=memory)
    assert 0.5 < record.blocks * settings["block_size"] * token_bytes / (memory - taken) < 1
    assert not record.faults


@on_each_gpu
@for_each_model
def test_closing_gives_the_memory_back(name, weights, sm, served):
    record = served(name, weights, sm)
    # ONNX Runtime's arena for the whole process keeps the first mebibyte that it took.
    assert record.end.memory <= MIB < record.start.memory
    assert record.end.pinned_memory == 0


def test_a_package_loads_while_another_serves(run, package):
    record = run("load_beside_another", package("qwen3", "int8", "cuda"), sm=90)
    assert record.captures and not record.faults


def test_bench_gives_a_share_of_the_devices_bandwidth(run, package):
    # The mock makes each reading's copies for real, and they are smaller on a small device.
    record = run("bench", package("qwen3", "int8", "cuda"), sm=90, memory=256 * MIB)
    assert record.bytes_per_second > 0 and record.workloads.decode.bandwidth_share > 0
    assert record.workloads.decode.int8_peak_share is None
    assert not record.faults and record.memory <= MIB


def test_a_state_is_copied_on_the_gpu_before_the_next_step_starts(run, package):
    record = run("resume_and_copy", package("qwen3_next", "int8", "cuda"), sm=90)
    assert record.cached == [0, 256]
    assert record.rows == [[[0], [1], [4], [3], [4], [5]]] * 4
    assert record.replays and not record.faults


def test_pinned_memory_is_used_again_only_when_nobody_holds_it(run):
    record = run("read_and_keep", sm=90)
    assert (record.reused, record.kept) == ([True, False], [[2, 2], [3, 3]])


@pytest.mark.parametrize(("name", "weights"), [("qwen3_moe", "f16"), ("gemma2", "bf16")])
def test_sm_75_refuses_experts_and_bf16_at_load(name, weights, run, package):
    outcome = run("load", package(name, weights, "cuda"), sm=75)
    assert outcome.error == "PackageError"
    assert "compute capability" in outcome.message
    assert "7.5" in outcome.message


def test_sm_75_loads_a_dense_package_in_float16(run, package):
    assert run("load", package("qwen3", "int8", "cuda"), sm=75).error is None
