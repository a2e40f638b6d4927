"""An op that is declared here, and nowhere else, is captured, moved, decomposed and verified."""

import pytest
import torch
from torch import Tensor

from aotpack.builder import build
from aotpack.builder.ops import OPS, custom_op
from aotpack.runtime.package import Package
from support.checkpoints import write_text_model


@custom_op(row_wise=True, span=1, captures=torch.ops.aten.leaky_relu.default, plain=True)
def leaky_relu(x: Tensor) -> Tensor:
    return torch.where(x > 0, x, x / 100)


DECLARED = OPS.pop("leaky_relu")  # so that no other test meets it


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_text_model("llama", tmp_path_factory.mktemp("leaky_relu"), hidden_act="leaky_relu")


@pytest.mark.parametrize(("target", "weights"), [("cpu", "f32"), ("xpu", "f32"), ("cuda", "f16")])
def test_the_model_builds_and_is_verified(target, weights, model, tmp_path, monkeypatch):
    monkeypatch.setitem(OPS, "leaky_relu", DECLARED)
    package = Package.open(build(model, target=target, weights=weights, output=tmp_path / "m.pkg"))
    assert package.manifest["ops"]["leaky_relu"] == "decomposed"
    assert package.manifest["verification"]["verified"]
    nodes = package.json("graphs/decoder.json")["nodes"]
    choices = [node for node in nodes if node["arguments"].get("function") == "where"]
    assert [node["rows"] for node in choices] == ["tokens", "outputs"]
