"""Calibration's interpreter on the general ops, in both of the types that it may compute in."""

from functools import partial

import pytest
import torch

from aotpack.builder.conformance.op_case import OpCase
from aotpack.builder.graph import PAGING, Rows, Value
from aotpack.builder.progress import Progress
from aotpack.builder.quantization.calibration import interpreter
from aotpack.builder.quantization.calibration.fisher import measure_sensitivity
from aotpack.builder.quantization.calibration.interpreter import Interpreter
from aotpack.builder.quantization.calibration.offload import Offloader
from aotpack.builder.quantization.calibration.texts import Texts
from aotpack.builder.quantization.formats import FLOAT_FORMATS
from aotpack.builder.weights import Matrix, Weight
from aotpack.runtime.replay import relative_error

WIDTH = 32
IDS = torch.randint(WIDTH, (2, 20), generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["f32", "bf16"], autouse=True)
def limit(request, monkeypatch):
    monkeypatch.setattr(interpreter, "FAST_FORMAT", request.param)
    monkeypatch.setattr(interpreter, "FAST", FLOAT_FORMATS[request.param])
    return 1e-4 if request.param == "f32" else 0.03


class Decoder(OpCase):
    """An embedding and a linear layer, for a test to go on from."""

    def __init__(self):
        super().__init__("decoder", "bf16")
        self.op = self.graph.add_op
        ids, self.positions = (
            self.graph.add_input(name, Value(Rows("tokens"), 1, "int32"))
            for name in ("token_ids", "positions")
        )
        self.paging = {name: self.graph.add_input(name, value) for name, value in PAGING.items()}
        table = Matrix((Weight.of("table", self.normal(WIDTH, WIDTH).bfloat16()),), "bf16")
        self.embedded = self.op("embedding", WIDTH, ids=ids, weight=table)
        self.x = self.linear(self.embedded, WIDTH, WIDTH, bias=False)

    def pointwise(self, function, x, y=None, z=None):
        return self.op("pointwise", WIDTH, function=function, x=x, y=y, z=z)

    def matrix(self, outputs, inputs):
        values = super().matrix(outputs, inputs).values()  # rounded once and for all
        return Matrix((Weight.of("matrix", values),), "bf16")

    def ending_in(self, node):
        self.graph.output([node])
        return Interpreter(self.graph, Offloader(spill=False))


def assert_equals_the_ops_whole_and_by_token(model, limit):
    texts, length = IDS.shape
    inputs = {node.name: x for node, x in model.inputs(Texts(IDS)).items()}
    inputs["block_table"] = torch.arange(texts)[:, None]
    inputs["cache"] = torch.zeros(1, 2, texts, length, WIDTH)
    (expected,), cache = model.graph.evaluate(inputs), model.new_cache(texts, length)
    steps = [model.run(model.inputs(Texts(IDS[:, [at]]), at), cache) for at in range(length)]
    for result in (model.run(model.inputs(Texts(IDS))), torch.stack(steps, dim=1).flatten(0, 1)):
        assert relative_error(result.float().numpy(), expected.numpy()) < limit


def test_a_patch_convolution(limit):
    case = Decoder()
    patches = case.op("patch_conv", WIDTH, x=case.x, weight=case.matrix(WIDTH, WIDTH), bias=None)
    assert_equals_the_ops_whole_and_by_token(case.ending_in(patches), limit)


@pytest.mark.parametrize(
    "settings",
    [
        {"chunk": 6},
        {"slopes": Weight.of("slopes", 2 ** -torch.arange(4.0))},
        {"sinks": Weight.of("sinks", torch.arange(4.0)), "window": 5, "softcap": 1.5},
    ],
)
def test_biased_attention(settings, limit):
    d = Decoder()
    k, v = (d.graph.add_columns(d.x, start, start + 16) for start in (0, 16))
    plain = {"layer": 0, "head_dim": 8, "scale": 0.3, "window": 0, "softcap": 0.0}
    settings = plain | {"chunk": 0, "slopes": None, "sinks": None} | settings
    attended = d.op("biased_paged_attention", WIDTH, q=d.x, k=k, v=v, **d.paging, **settings)
    assert_equals_the_ops_whole_and_by_token(d.ending_in(attended), limit)


def test_routed_experts_with_ids_that_bfloat16_cannot_hold(limit):
    d, experts = Decoder(), 600
    router = Matrix((d.weight(experts, WIDTH),))
    scores = d.op("linear", experts, x=d.embedded, weight=router, bias=None)
    ids = d.op("top_k", 2, x=scores, run=experts, count=2)
    mixed = d.op(
        "routed_experts",
        WIDTH,
        x=d.x,
        ids=ids,
        shares=d.op("gather_runs", 2, x=scores, indices=ids, run=1),
        up=d.matrix(experts * 16, WIDTH),
        up_bias=d.weight(experts * 16),
        down=d.matrix(experts * WIDTH, 8),
        down_bias=None,
        experts=experts,
        kind="silu",
        form="gated",
        limit=2.0,
        offset=1.0,
    )
    assert_equals_the_ops_whole_and_by_token(d.ending_in(mixed), limit)


def test_positions_stay_exact_through_a_float32_matrix():
    d = Decoder()
    positions = d.op("to_float", 1, x=d.positions)
    ones = Matrix((Weight.of("ones", torch.ones(1, 1)),))
    model = d.ending_in(d.op("linear", 1, x=positions, weight=ones, bias=None))
    assert model.run(model.inputs(Texts(IDS[:1, :2]), 1001)).flatten().tolist() == [1001, 1002]


def test_an_infinite_branch_that_where_drops_changes_no_sensitivity():
    def sensitivities(steepness):
        d = Decoder()
        constant = partial(Weight.of, "constant")
        is_negative = d.pointwise("less", d.x, constant(torch.zeros(1)))
        # It is 1 where x is negative, and elsewhere it may overflow.
        positive = d.pointwise("maximum", d.x, constant(torch.zeros(1)))
        steep = d.pointwise(
            "exp", d.pointwise("mul", positive, constant(torch.tensor([steepness])))
        )
        only_compared = d.linear(d.x, WIDTH, WIDTH, bias=False)
        chosen = d.pointwise("where", is_negative, steep, d.x)
        model = d.ending_in(d.pointwise("add", chosen, d.pointwise("less", only_compared, d.x)))
        found = measure_sensitivity(model, [d.x, only_compared], [Texts(IDS)], Progress())
        return [each.loss for each in found.values()]

    loss, unfelt = sensitivities(1e4)
    assert loss == pytest.approx(sensitivities(1.0)[0]) and loss > unfelt == 0
