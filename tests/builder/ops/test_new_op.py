"""An op that is declared here, and nowhere else, is captured, moved, decomposed and verified."""

from dataclasses import replace

import pytest
import torch
from torch import Tensor
from torch.nn import functional

from aotpack.builder import UnsupportedModelError, build
from aotpack.builder.ops import OPS, activation, add, custom_op, decomposes, mul
from aotpack.builder.passes.decompose import decompose
from aotpack.runtime.package import Package
from support.checkpoints import write_text_model
from support.graphs import flattened


@custom_op(row_wise=True, span=1, captures=torch.ops.aten.leaky_relu.default)
def leaky_relu(x: Tensor) -> Tensor:
    return functional.leaky_relu(x)


@decomposes(leaky_relu)
def _(x):
    slope = torch.full(x.shape[1:], 0.01)
    return add(mul(x, slope), mul(activation(x, "relu"), 1 - slope))


DECLARED = OPS.pop("leaky_relu")  # so that no other test meets it


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_text_model("llama", tmp_path_factory.mktemp("leaky_relu"), hidden_act="leaky_relu")


def test_without_the_declaration_the_model_is_refused(model, tmp_path):
    with pytest.raises(UnsupportedModelError, match=r"aten\.leaky_relu"):
        build(model, output=tmp_path / "model.pkg")


@pytest.mark.parametrize(("target", "weights"), [("cpu", "f32"), ("xpu", "f32"), ("cuda", "f16")])
def test_with_it_the_model_builds_and_is_verified(target, weights, model, tmp_path, monkeypatch):
    monkeypatch.setitem(OPS, "leaky_relu", DECLARED)
    package = Package.open(build(model, target=target, weights=weights, output=tmp_path / "m.pkg"))
    assert package.manifest["ops"]["leaky_relu"] == "decomposed"
    assert package.manifest["verification"]["verified"]
    relus = [n for n in package.json("graphs/decoder.json")["nodes"] if n["op"] == "activation"]
    assert [node["rows"] for node in relus] == ["tokens", "outputs"]


@pytest.mark.parametrize(
    ("decomposition", "reason"),
    [
        (lambda x: x * activation(x, "relu"), "functions only to weights"),
        (lambda x: mul(x, torch.tensor(0.5)), "invalid for input of size 1"),
    ],
)
def test_a_decomposition_that_no_graph_expresses_fails(decomposition, reason, monkeypatch):
    monkeypatch.setitem(OPS, "leaky_relu", replace(DECLARED, decomposition=decomposition))
    with pytest.raises(RuntimeError, match=reason):
        decompose(flattened(functional.leaky_relu, x=4), {"leaky_relu"})
