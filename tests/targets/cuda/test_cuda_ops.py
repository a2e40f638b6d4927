"""Each op in ONNX, against its reference."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from aotpack.builder.conformance.attention_cases import _paged_layers
from aotpack.builder.conformance.op_cases import CASES
from aotpack.builder.conformance.op_checks import CompiledCases
from aotpack.builder.conformance.primitive_cases import PRIMITIVE_CASES, _experts
from aotpack.builder.conformance.recurrent_cases import RECURRENT_CASES
from aotpack.builder.errors import UnsupportedModelError
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import open_executor
from aotpack.targets.cuda import TARGET
from aotpack.targets.cuda.build.lowerings import LOWERINGS
from aotpack.targets.cuda.run.reference_kernels import REFERENCE_KERNELS

CHECK_ROUTE = EngineOptions(device="cpu").for_executor()


@pytest.mark.parametrize("weights", TARGET.weight_formats)
@pytest.mark.parametrize("name", CASES)
def test_op_equals_its_reference(name, weights, tmp_path):
    cases = CompiledCases([name], tmp_path / "case.pkg", target="cuda", weights=weights)
    cases.check(name, *cases.variants)


@pytest.mark.parametrize(
    ("op", "weights", "arithmetic"),
    [("MoE", "f16", "float16"), ("QMoE", "int8", "int8"), ("QMoE", "int4", "int8")],
)
def test_onnx_runtimes_own_kernel_reads_the_experts_as_we_do(
    op, weights, arithmetic, tmp_path, monkeypatch
):
    """On a CPU, QMoE rounds activations to 8 bits."""
    monkeypatch.delitem(REFERENCE_KERNELS, op)
    cases = CompiledCases(["experts"], tmp_path / "case.pkg", target="cuda", weights=weights)
    cases.check("experts", replace(cases.variants[0], device="cpu", arithmetic=arithmetic))


@pytest.mark.parametrize("weights", ["f16", "bf16"])
@pytest.mark.parametrize("name", RECURRENT_CASES)
def test_recurrent_op_equals_its_reference(name, weights, tmp_path):
    cases = CompiledCases([name], tmp_path / "case.pkg", target="cuda", weights=weights)
    cases.check(name, *cases.variants)


@pytest.mark.parametrize(
    "weights", ["f16", *(pytest.param(w, marks=pytest.mark.slow) for w in ("bf16", "int8", "int4"))]
)
@pytest.mark.parametrize("name", [*PRIMITIVE_CASES, "sinks", "biased_encoder_attention"])
def test_optional_op_equals_its_reference(name, weights, tmp_path):
    cases = CompiledCases([name], tmp_path / "case.pkg", target="cuda", weights=weights)
    cases.check(name, *cases.variants)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "weights", "arithmetic"), [("MoE", "f16", "float16"), ("QMoE", "int8", "int8")]
)
def test_onnx_runtimes_own_kernel_reads_biases_and_limits_as_we_do(
    op, weights, arithmetic, tmp_path, monkeypatch
):
    clamped = {"inner": 20, "kind": "quick_gelu", "limit": 1.5, "offset": 1.0, "has_bias": True}
    monkeypatch.setitem(CASES, "x", lambda case: _experts(case, clamped))
    monkeypatch.delitem(REFERENCE_KERNELS, op)
    cases = CompiledCases(["x"], tmp_path / "case.pkg", target="cuda", weights=weights)
    cases.check("x", replace(cases.variants[0], device="cpu", arithmetic=arithmetic))


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ({"kind": "tanh", "form": "plain"}, "activated by silu or .*, not by tanh"),
        ({"kind": "silu", "form": "squared"}, "then squared, by relu, not by silu"),
        ({"kind": "gelu_tanh", "limit": 2.0}, "cannot clamp or offset .* gated by gelu_tanh"),
    ],
)
def test_experts_that_the_kernel_lacks_are_refused_by_name(layer, reason, tmp_path, monkeypatch):
    monkeypatch.setitem(CASES, "x", lambda case: _experts(case, {"inner": 20} | layer))
    with pytest.raises(UnsupportedModelError, match=reason):
        CompiledCases(["x"], tmp_path / "case.pkg", target="cuda", weights="f16")


@pytest.mark.parametrize(
    ("head_dim", "argument", "reason"),
    [
        (24, "slopes", "ALiBi"),
        (24, "chunk", "chunked form"),
        (264, "sinks", "sinks in heads wider than 256"),
        (520, "window", "heads wider than 512"),
    ],
)
def test_attention_that_the_kernel_lacks_is_refused_by_name(
    head_dim, argument, reason, tmp_path, monkeypatch
):
    def make(case):
        layer = {argument: case.weight(2) if argument in ("slopes", "sinks") else 50}
        return _paged_layers(case, "biased_paged_attention", 2, 1, head_dim, layer)

    monkeypatch.setitem(CASES, "x", make)
    with pytest.raises(UnsupportedModelError, match=f"the cuda target's attention has no {reason}"):
        CompiledCases(["x"], tmp_path / "case.pkg", target="cuda", weights="f16")


def experts_gated_by(kind):
    def make(case):
        nodes = CASES["experts"](case)
        for node in nodes:
            node.update_kwarg("kind", kind)
        return nodes

    return make


def test_experts_take_gelu_and_refuse_other_gates(tmp_path, monkeypatch):
    for kind in ("gelu_tanh", "relu"):
        monkeypatch.setitem(CASES, kind, experts_gated_by(kind))
    cases = CompiledCases(["gelu_tanh"], tmp_path / "case.pkg", target="cuda", weights="f16")
    cases.check("gelu_tanh", *cases.variants)
    with pytest.raises(UnsupportedModelError, match="not by relu"):
        CompiledCases(["relu"], tmp_path / "case.pkg", target="cuda", weights="f16")


def test_a_convolution_with_another_activation_is_refused(tmp_path, monkeypatch):
    def with_relu(case):
        nodes = RECURRENT_CASES["convolution"](case)
        nodes[0].update_kwarg("kind", "relu")
        return nodes

    monkeypatch.setitem(CASES, "relu", with_relu)
    with pytest.raises(UnsupportedModelError, match="causal_conv1d with silu, not relu"):
        CompiledCases(["relu"], tmp_path / "case.pkg", target="cuda", weights="f16")


def test_a_sum_joins_its_norm_unless_a_plugin_lowers_that(tmp_path, monkeypatch):
    def sums(case):
        op, x, y = case.graph.add_op, case.floats("x", 60), case.floats("y", 60)
        first, second = op("add", 60, x=x, other=y), op("add", 60, x=y, other=y)
        centered = op(
            "layer_norm", 60, x=second, weight=case.weight(60), bias=case.weight(60), epsilon=0.1
        )
        return [first, op("rms_norm", 60, x=first, weight=case.weight(60), epsilon=0.1), centered]

    def joined():
        cases = CompiledCases(["sums"], tmp_path / "case.pkg", target="cuda", weights="f16")
        cases.check("sums", *cases.variants)
        graph = bytes(cases.package.view("cuda/sums.onnx"))
        return b"SkipSimplifiedLayerNorm" in graph, b"SkipLayerNorm" in graph

    monkeypatch.setitem(CASES, "sums", sums)
    assert joined() == (True, True)
    ours = LOWERINGS["rms_norm"]
    monkeypatch.setitem(LOWERINGS, "rms_norm", lambda *a, **k: ours(*a, **k))
    assert joined() == (False, True)


def test_the_check_route_overflows_where_float16_would(tmp_path):
    inputs = {key: np.full((1, 38), 300, np.float32) for key in ("x", "y")}
    for weights, is_finite in (("f16", False), ("bf16", True)):
        cases = CompiledCases(["pointwise"], tmp_path / "case.pkg", target="cuda", weights=weights)
        with closing(open_executor(cases.package, CHECK_ROUTE)) as executor:
            assert np.isfinite(executor.run("pointwise", inputs)[-2]).all() == is_finite
