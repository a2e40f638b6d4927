"""The code that drives a GPU, with ONNX Runtime's CPU provider in the place of its CUDA one."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

from aotpack.builder.conformance.op_cases import make_case
from aotpack.builder.conformance.op_checks import TOLERANCES, CompiledCases
from aotpack.builder.conformance.recurrent_cases import RECURRENT_CASES
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.targets.cuda.build.lowerings import LOWERINGS
from aotpack.targets.cuda.run import executor
from aotpack.targets.cuda.run.gpu_program import GpuProgram
from aotpack.targets.cuda.run.shapes import Pages
from aotpack.targets.cuda.run.steps import BOUNDS, Step, make_step
from aotpack.targets.cuda.run.warm_up import usual_steps

from .emulator.host import Host

PAGES = Pages(block_size=256, spare_block=99, most_prompt_rows=20)
NAMES = ["token_ids", "block_table", "paging.query_starts", "paging.past_lengths", BOUNDS]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("binding") / "case.pkg"
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(LOWERINGS, "gated_activation")  # only a GPU has SwiGLU
        cases = CompiledCases(["products"], path, target="cuda", weights="f16")
    return GpuProgram(cases.package, "products", Host(0))


def test_steps_reuse_their_buffers_and_return_only_the_wanted_rows(program):
    case, tolerance = make_case("products", "f16"), TOLERANCES["float16"]
    kept = []
    for rows, wanted, batch in [(4, 3, 4), (7, 7, None), (8, 5, 8), (4, 4, 4), (1, 0, None)]:
        inputs = case.draw(rows)
        expected = [x.numpy()[:wanted] for x in case.graph.evaluate(inputs)]
        arrays = {name: x.numpy() for name, x in inputs.items()}
        kept.append((program.run(Step(arrays, [wanted] * len(expected), batch)), expected))
    assert len(program._replays) == 2
    for results, expected in kept:  # later steps have not overwritten them
        for result, right in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, right, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_pages_start_as_zeros(dtype, program):
    pages = Host(0).allocate_pages(program._session, (3, 16, 2, 8), dtype)
    assert pages.data_type() == f"tensor({dtype})"
    assert ctypes.string_at(pages.data_ptr(), 1536) == bytes(1536)


@pytest.mark.parametrize("name", RECURRENT_CASES)
def test_states_are_updated_once_and_where_they_lie(name, tmp_path, monkeypatch):
    """In steps that run eagerly, and in one that is padded and replayed."""
    cases = CompiledCases([name], tmp_path / "case.pkg", target="cuda", weights="f16")
    monkeypatch.setattr(executor, "open_gpu", lambda _: Host(0))
    cases.check(name, replace(cases.variants[0], device="cuda"))


def column(values):
    return np.array(values, np.int32).reshape(-1, 1)


def step_for(spec, lengths, new=1, outputs=None, pages=PAGES, **tables):
    count = len(lengths)
    inputs = {
        "token_ids": column([7] * count * new),
        "positions": column([0] * count * new),
        "output_rows": column(range(count if outputs is None else outputs)),
        "query_starts": column(range(0, count * new + 1, new)),
        "context_lengths": column(lengths),
        "block_table": np.ones((count, -(-max(lengths) // 256)), np.int32),
    }
    return make_step(spec, inputs | tables, [*NAMES, *tables], pages)


@pytest.fixture
def spec(package):
    return Package.open(package("qwen3", "int8", "cuda")).manifest["programs"]["decoder"]


def test_a_decode_step_is_filled_up_with_requests_on_the_spare_block(spec):
    step = step_for(spec, [5, 600, 256])
    assert (step.batch, step.output_rows) == (4, [3])
    assert step.arrays["block_table"].tolist() == [[1, 1, 1, 99]] * 3 + [[99] * 4]
    assert step.arrays["paging.past_lengths"].tolist() == [4, 599, 255, 0]


def test_each_cache_group_has_its_own_padded_table(spec):
    table = next(x for x in spec["inputs"] if x["name"] == "block_table")
    spec["inputs"].append(table | {"name": "block_table_1"})
    step = step_for(spec, [5, 300, 256], block_table_1=np.full((3, 3), 2))
    assert step.arrays["block_table"].tolist() == [[1, 1]] * 3 + [[99, 99]]
    assert step.arrays["block_table_1"].tolist() == [[2, 2]] * 3 + [[99, 99]]


def test_decode_steps_of_one_shape_share_bounds_that_hold_for_each(spec):
    bounds_by_shape = {}
    for count in range(1, 65):
        for longest in (1, 256, 257, 512, 513, 1024, 1025):
            step = step_for(spec, [longest] + [1] * (count - 1))
            bounds = step.arrays[BOUNDS].tolist()
            assert bounds[2] <= longest <= bounds[1]
            assert bounds_by_shape.setdefault(step.arrays["block_table"].shape, bounds) == bounds
    assert len(bounds_by_shape) == 11 * 4


def test_prompts_are_filled_up_with_one_request_of_tokens_and_others_of_none(spec):
    step = step_for(spec, [5, 300], new=5)
    assert (step.batch, step.output_rows, len(step.arrays["token_ids"])) == (4, [2], 16)
    assert step.arrays["paging.query_starts"].tolist() == [0, 5, 10, 16, 16, 16]
    assert step.arrays["paging.past_lengths"].tolist() == [0, 295, 0, 0, 0]
    assert step.arrays["block_table"].tolist() == [[1, 1] + [99] * 14] * 2 + [[99] * 16] * 3
    assert step.arrays[BOUNDS].tolist() == [16, 4096, 1]


def test_other_steps_are_not_replayed(spec):
    assert step_for(spec, [9] * 20, new=2).batch == 20
    assert step_for(spec, [9] * 21, new=2).batch is None
    assert step_for(spec, [30], new=30, outputs=30).batch is None
    assert step_for(spec, [513], new=513).batch is None
    assert step_for(spec, [4097], new=2).batch is None
    assert step_for(spec, [9], new=2, pages=PAGES._replace(most_prompt_rows=0)).batch is None


@pytest.mark.parametrize(("requests", "tokens"), [(1, 7), (20, 100), (64, 2048)])
def test_every_shape_up_to_the_usual_context_is_met_at_the_start(requests, tokens, spec):
    pages = PAGES._replace(most_prompt_rows=requests)
    options = EngineOptions(max_num_seqs=requests, max_num_batched_tokens=tokens).for_executor()

    def shapes(steps):
        return {tuple(x.shape for x in step.arrays.values()) for step in steps if step.batch}

    steps = (
        step_for(spec, [longest] * count, new, pages=pages)
        for count in range(1, requests + 1)
        for new in range(1, min(tokens, 512) // count + 1)
        for longest in (new, 512, 1024, 2048)
    )
    assert shapes(steps) <= shapes(usual_steps(spec, NAMES, pages, options))
