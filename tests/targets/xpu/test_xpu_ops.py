"""Each op on OpenVINO, against its reference."""

from contextlib import closing

import numpy as np
import pytest

from aotpack.builder.conformance.op_cases import CACHE_TOKENS, CASES, make_case
from aotpack.builder.conformance.op_checks import TOLERANCES, CompiledCases, reference_steps
from aotpack.builder.conformance.recurrent_cases import RECURRENT_CASES
from aotpack.runtime.options import EngineOptions
from aotpack.runtime.targets import open_executor
from aotpack.targets.xpu import TARGET


@pytest.mark.parametrize("weights", TARGET.weight_formats)
@pytest.mark.parametrize("name", CASES)
def test_op_equals_its_reference(name, weights, tmp_path):
    cases = CompiledCases([name], tmp_path / "case.pkg", target="xpu", weights=weights)
    cases.check(name, *cases.variants)


@pytest.mark.parametrize("name", RECURRENT_CASES)
def test_recurrent_op_equals_its_reference(name, tmp_path):
    cases = CompiledCases([name], tmp_path / "case.pkg", target="xpu", weights="f32")
    cases.check(name, *cases.variants)


@pytest.mark.parametrize("weights", ["f32", "f16"])
def test_what_earlier_requests_left_in_the_cache_does_not_leak(weights, tmp_path):
    name = "grouped_attention"
    cases = CompiledCases([name], tmp_path / "case.pkg", target="xpu", weights=weights)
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


def test_no_wanted_rows_give_an_empty_result(tmp_path):
    cases = CompiledCases(["rows"], tmp_path / "case.pkg", target="xpu", weights="f32")
    inputs = {key: x.numpy() for key, x in make_case("rows", "f32").draw(5).items()}
    options = EngineOptions(device="cpu").for_executor()
    with closing(open_executor(cases.package, options)) as executor:
        results = executor.run("rows", inputs | {"chosen": inputs["chosen"][:0]})
    assert [len(result) for result in results[:2]] == [5, 0]
