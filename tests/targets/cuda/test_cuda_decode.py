"""Our own decode kernels: the plan against transformers, and the kernels against the plan."""

import numpy as np
import pytest

from aotpack.builder import build
from aotpack.builder.conformance import check_model
from aotpack.runtime.package import Package
from aotpack.targets.cuda.build.lowerings import LOWERINGS
from aotpack.targets.cuda.run.decode.plan import is_planned, read_plan
from aotpack.targets.cuda.run.decode.reference import run_plan
from aotpack.targets.cuda.run.decode.runner import DecodeRunner
from aotpack.targets.cuda.run.executor import CudaExecutor
from aotpack.targets.cuda.run.shapes import Pages
from aotpack.targets.cuda.run.steps import BOUNDS, make_step
from aotpack.targets.program_inputs import block_tables, given_inputs

from .emulator.host import EMULATED_AND_REAL

MODELS = [
    ("qwen3_aligned", "int8"),
    ("qwen2_aligned", "int4"),
    ("phi3_aligned", "int8"),
    ("llama_aligned", "int8"),
    ("qwen3_vl_aligned", "int8"),
]
DEVICE = CudaExecutor.find_device()
# Contexts within one round of keys, at its edge, and in splits of one round and of several.
STEPS = [[1], [129], [128, 2, 700], [4500], [700, *range(40, 290, 25)]]
SLOW_WITH_NO_GPU = [] if DEVICE else [pytest.mark.slow]


@pytest.mark.parametrize(
    ("name", "weights"),
    [MODELS[0], *(pytest.param(*x, marks=SLOW_WITH_NO_GPU) for x in MODELS[1:])],
)
def test_a_model_with_a_plan_equals_transformers_in_every_way(name, weights, checkpoint, package):
    path = package(name, weights, "cuda")
    kernels = read_plan(Package.open(path), "decoder")["kernels"]
    names = [kernel["name"] for kernel in kernels]
    layer = ["linear", "attention", "linear", "linear", "linear"]
    assert names == ["embedding", *layer * names.count("attention"), "linear"]
    check_model(path, checkpoint(name), device=DEVICE or "cpu")


def test_a_model_with_other_sizes_gets_no_plan(package):
    assert not read_plan(Package.open(package("qwen3", "int8", "cuda")), "decoder")


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["f16", "bf16"])
def test_float_weights_get_no_plan(weights, package):
    assert not read_plan(Package.open(package("qwen3_aligned", weights, "cuda")), "decoder")


@pytest.mark.slow
def test_a_plugins_lowering_is_not_passed_over(checkpoint, tmp_path, monkeypatch):
    ours = LOWERINGS["add"]
    monkeypatch.setitem(LOWERINGS, "add", lambda *a, **k: ours(*a, **k))
    path = build(checkpoint("qwen3_aligned"), target="cuda", output=tmp_path / "a.pkg")
    assert not read_plan(Package.open(path), "decoder")


@pytest.mark.parametrize("open_gpu", EMULATED_AND_REAL)
@pytest.mark.parametrize(("name", "weights"), MODELS)
def test_the_kernels_equal_their_references(name, weights, open_gpu, package):
    """Each on the inputs that it had. The cache starts with NaNs wherever no step should read."""
    gpu, package = open_gpu(), Package.open(package(name, weights, "cuda"))
    plan, data = read_plan(package, "decoder"), package.view("cuda/decoder.data")
    block_size, rng = package.manifest["target_settings"]["block_size"], np.random.default_rng(0)
    runner = DecodeRunner(plan, data, block_size, gpu)
    for lengths in STEPS:
        step, cache = random_step(package, lengths, rng)
        assert is_planned(step)
        memory, addresses = gpu.allocate_parts({part: x.nbytes for part, x in cache.items()})
        for part, address in addresses.items():
            gpu.driver.write(address, cache[part])
            runner.use_cache(part, address)
        for _ in range(2):  # the second finds what the first left for its splits
            runner.start(step)
        values = step.arrays | cache
        for kernel in plan["kernels"]:
            expected = run_plan(plan | {"kernels": [kernel]}, data, values)
            result = read_like(expected, gpu, runner._addresses[kernel["result"]])
            values[kernel["result"]] = result
            assert_close(result[: len(lengths)], expected[: len(lengths)], kernel["result"])
        for part, address in addresses.items():
            assert_close(read_like(cache[part], gpu, address)[:-1], cache[part][:-1], part)
        del memory


def read_like(array, gpu, address):
    words = gpu.driver.read(address, (1, array.nbytes // 4))
    return words.view(array.dtype).reshape(array.shape).copy()


def assert_close(result, expected, name):
    result, expected = result.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_allclose(result, expected, 0.005, 0.005 * np.nanstd(expected), err_msg=name)


def random_step(package, lengths, rng):
    """One token for each request, on scattered blocks. The cache's last block is the spare one."""
    spec, settings = package.manifest["programs"]["decoder"], package.manifest["target_settings"]
    block_size, count = settings["block_size"], len(lengths)
    needed = [-(-length // block_size) for length in lengths]
    spare = sum(needed) * len(block_tables(spec))
    free, is_filled = iter(rng.permutation(spare)), np.zeros((spare + 1, block_size), bool)
    inputs = {x["name"]: np.zeros((count, x["width"] or 1)) for x in given_inputs(spec)}
    for name in block_tables(spec):
        inputs[name] = np.full((count, max(needed)), spare)
        for table, length, blocks in zip(inputs[name], lengths, needed, strict=True):
            table[:blocks] = [next(free) for _ in range(blocks)]
            past = np.arange(length - 1)
            is_filled[table[past // block_size], past % block_size] = True
    inputs |= {
        "token_ids": rng.integers(300, size=(count, 1)),
        "positions": rng.integers(2000, size=inputs["positions"].shape),
        "query_starts": np.arange(count + 1)[:, None],
        "context_lengths": np.array(lengths)[:, None],
        "image_features": np.zeros((1, 1)),
    }
    cache = {}
    for layer in settings["layers"]["decoder"]:
        for part in ("keys", "values"):
            shape = (*is_filled.shape, layer["heads"], layer["head_dim"])
            numbers = np.where(is_filled[..., None, None], rng.normal(size=shape), np.nan)
            cache[f"{part}.{layer['layer']}"] = numbers.astype(np.float16)
    names = ["token_ids", "positions", "paging.query_starts", "paging.past_lengths", BOUNDS]
    return make_step(spec, inputs, [*names, *block_tables(spec)], Pages(block_size, spare)), cache
