"""Each op on OpenVINO, against its reference."""

from contextlib import closing

import pytest

from aotpack.builder.conformance.attention_cases import BIASED_ATTENTION_CASES, _paged_layers
from aotpack.builder.conformance.op_cases import CASES, make_case
from aotpack.builder.conformance.op_checks import CompiledCases
from aotpack.builder.conformance.primitive_cases import PRIMITIVE_CASES, _apply, _whole_numbers
from aotpack.builder.conformance.recurrent_cases import RECURRENT_CASES
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import open_executor
from aotpack.targets.xpu import TARGET
from aotpack.targets.xpu.build.compiler import XpuCompiler
from aotpack.targets.xpu.build.lowerings import LOWERINGS


@pytest.mark.parametrize("weights", TARGET.weight_formats)
@pytest.mark.parametrize("name", CASES)
def test_op_equals_its_reference(name, weights, tmp_path):
    cases = CompiledCases([name], tmp_path / "case.pkg", target="xpu", weights=weights)
    cases.check(name, *cases.variants)


@pytest.mark.parametrize("name", RECURRENT_CASES)
def test_recurrent_op_equals_its_reference(name, tmp_path):
    cases = CompiledCases([name], tmp_path / "case.pkg", target="xpu", weights="f32")
    cases.check(name, *cases.variants)


@pytest.mark.parametrize(
    "weights", ["f32", *(pytest.param(w, marks=pytest.mark.slow) for w in ("f16", "int8", "int4"))]
)
@pytest.mark.parametrize("name", PRIMITIVE_CASES | BIASED_ATTENTION_CASES)
def test_optional_op_equals_its_reference(name, weights, tmp_path):
    cases = CompiledCases([name], tmp_path / "case.pkg", target="xpu", weights=weights)
    cases.check(name, *cases.variants)


@pytest.mark.slow
def test_heads_may_be_512_wide(tmp_path, monkeypatch):
    layers = {}, {"softcap": 1.5}, {"head_dim": 64, "window": 37}
    monkeypatch.setitem(
        CASES, "x", lambda case: _paged_layers(case, "paged_attention", 2, 1, 512, *layers)
    )
    cases = CompiledCases(["x"], tmp_path / "case.pkg", target="xpu", weights="f32")
    cases.check("x", *cases.variants)


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("sinks", set()),
        ("biased_encoder_attention", set()),
        ("chunks_and_slopes", {"biased_paged_attention"}),
        ("grouped_attention", {"paged_attention"}),  # one layer has a soft cap
    ],
)
def test_the_compiler_says_which_attention_is_plain_ops(name, plain):
    graphs = {name: make_case(name, "f32").graph}
    assert XpuCompiler("f32", {}, LOWERINGS).plain_ops(graphs) == plain


def test_a_whole_quotient_is_exact(tmp_path, monkeypatch):
    def make(case):
        positions = _whole_numbers(case, "positions", 64, 3000)
        return [_apply(case, "floor", _apply(case, "div", positions, n)) for n in (41, 47, 61)]

    monkeypatch.setitem(CASES, "x", make)
    cases = CompiledCases(["x"], tmp_path / "case.pkg", target="xpu", weights="f32")
    cases.check("x", *cases.variants)


def test_no_wanted_rows_give_an_empty_result(tmp_path):
    cases = CompiledCases(["rows"], tmp_path / "case.pkg", target="xpu", weights="f32")
    inputs = {key: x.numpy() for key, x in make_case("rows", "f32").draw(5).items()}
    options = EngineOptions(device="cpu").for_executor()
    with closing(open_executor(cases.package, options)) as executor:
        results = executor.run("rows", inputs | {"chosen": inputs["chosen"][:0]})
    assert [len(result) for result in results[:2]] == [5, 0]
