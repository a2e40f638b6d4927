"""Each op on OpenVINO, against its reference."""

from contextlib import closing

import pytest

from aotpack.builder.conformance.op_cases import CASES, make_case
from aotpack.builder.conformance.op_checks import CompiledCases
from aotpack.builder.conformance.recurrent_cases import RECURRENT_CASES
from aotpack.runtime.params.engine import EngineOptions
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


def test_no_wanted_rows_give_an_empty_result(tmp_path):
    cases = CompiledCases(["rows"], tmp_path / "case.pkg", target="xpu", weights="f32")
    inputs = {key: x.numpy() for key, x in make_case("rows", "f32").draw(5).items()}
    options = EngineOptions(device="cpu").for_executor()
    with closing(open_executor(cases.package, options)) as executor:
        results = executor.run("rows", inputs | {"chosen": inputs["chosen"][:0]})
    assert [len(result) for result in results[:2]] == [5, 0]
