"""The primitives and the loops that they fuse into, on usual values and on special ones."""

import itertools
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch

from aotpack.builder.conformance.op_case import OpCase
from aotpack.builder.conformance.op_cases import CASES, make_case
from aotpack.builder.conformance.op_checks import CompiledCases
from aotpack.builder.graph import width_of
from aotpack.builder.ops import FUNCTIONS
from aotpack.builder.weights import Weight
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import open_executor
from aotpack.targets.cpu.build.codegen import generate
from aotpack.targets.cpu.build.emitter import row_length
from aotpack.targets.cpu.build.loop_fusion import fuse_loops
from aotpack.targets.cpu.build.lowerings import LOWERINGS
from support.graphs import assert_same_results
from support.instruction_sets import with_emulated_avx512

CONFORMANCE_CASES = ("functions", "runs")
WIDTH = 37
UNARY = ("neg", "abs", "floor", "sqrt", "exp", "log", "sin", "cos", "tanh", "erf")
SPECIAL = [0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 2, 3, -2.5, 0.5, 1e-42, 3e38, -3e38, 89, -110]


def apply(case, function, *operands):
    named = dict.fromkeys("xyz") | dict(zip("xyz", operands, strict=False))
    return case.graph.add_op(
        "pointwise", max(map(row_length, operands)), function=function, **named
    )


def scalar(case, value):
    return case.graph.add_weight(Weight.of(repr(value), torch.tensor([float(value)])))


def repeated(case, x, column=0):
    return case.graph.add_op("take_columns", WIDTH, x=x, sources=[column] * WIDTH)


def norm(case, x):
    """An RMS norm as it falls through to primitives."""
    op, width = case.graph.add_op, width_of(x)
    total = op("reduce_runs", 1, x=op("mul", width, x=x, other=x), run=width, kind="sum")
    root = apply(case, "sqrt", apply(case, "div", total, scalar(case, width)))
    scaled = op("mul", width, x=x, other=repeated(case, apply(case, "div", scalar(case, 1), root)))
    return op("mul", width, x=scaled, other=case.weight(width))


def diamond(case, x):
    op = partial(case.graph.add_op, "activation", WIDTH)
    shared = op(x=x, kind="tanh")
    return case.graph.add_op("add", WIDTH, x=op(x=shared, kind="gelu"), other=shared)


def shared_broadcast(case, x):
    """Two loops read one column of a wider value."""
    op, column = case.graph.add_op, repeated(case, apply(case, "abs", x), column=5)
    reversed_columns = list(range(WIDTH))[::-1]
    first = op(
        "take_columns", WIDTH, x=op("mul", WIDTH, x=x, other=column), sources=reversed_columns
    )
    return op("add", WIDTH, x=column, other=first)


def read_elsewhere(case, x):
    op, inner = case.graph.add_op, apply(case, "exp", x)
    total = op("reduce_runs", 1, x=inner, run=WIDTH, kind="sum")
    clamped = op("clamp", WIDTH, x=apply(case, "div", inner, total), low=-torch.inf, high=0.05)
    return op("softplus", WIDTH, x=clamped)


def only_broadcasts(case, x):
    return apply(case, "sub", repeated(case, x, 1), repeated(case, x, 2))


CHAINS = {
    norm: ["mul", "reduce_runs", "pointwise"],
    diamond: ["activation+add"],
    shared_broadcast: ["pointwise", "pointwise", "take_columns", "pointwise"],
    read_elsewhere: ["pointwise", "reduce_runs", "pointwise"],
    only_broadcasts: ["pointwise"],
}


def chains(case):
    x = case.floats("x", WIDTH)
    return [chain(case, x) for chain in CHAINS]


def each_function(case):
    x, y = case.floats("x", WIDTH), case.floats("y", WIDTH)
    operands = dict.fromkeys(UNARY, (x,)) | {"where": (x, y, x)}
    return [
        *(apply(case, name, *operands.get(name, (x, y))) for name in FUNCTIONS),
        case.graph.add_op("softplus", WIDTH, x=x),
        case.graph.add_op("clamp", WIDTH, x=x, low=-1.5, high=torch.inf),
    ]


def gelu_tanh(case):
    return [case.graph.add_op("activation", WIDTH, x=case.floats("x", WIDTH), kind="gelu_tanh")]


def rankings(case):
    op, x = case.graph.add_op, case.floats("x", 40)
    return [
        *(op("top_k", 40 // run * 4, x=x, run=run, count=4) for run in (4, 20)),
        *(op("reduce_runs", 40 // run, x=x, run=run, kind="max") for run in (2, 20)),
    ]


def lookups(case):
    x, ids, op = case.floats("x", 24), case.floats("ids", 3), case.graph.add_op
    weights = {"up": case.matrix(8 * 10, 24), "down": case.matrix(8 * 24, 10)}
    weights |= {"up_bias": None, "down_bias": None, "shares": case.floats("shares", 3)}
    settings = {"experts": 8, "kind": "relu", "form": "plain", "limit": 0.0, "offset": 0.0}
    return [
        op("gather_runs", 9, x=x, indices=ids, run=3),
        op("routed_experts", 24, x=x, ids=ids, **weights, **settings),
    ]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    cases = {case.__name__: case for case in (chains, each_function, gelu_tanh, rankings, lookups)}
    path = tmp_path_factory.mktemp("primitives") / "cases.pkg"
    with pytest.MonkeyPatch.context() as patch:
        for name, case in cases.items():
            patch.setitem(CASES, name, case)
        with with_emulated_avx512():
            package = CompiledCases([*cases, *CONFORMANCE_CASES], path, target="cpu", weights="f32")
        yield package


def on_each_variant(compiled, name, inputs, threads=1):
    for variant in compiled.variants:
        options = EngineOptions(device=variant.device, threads=threads).for_executor()
        with closing(open_executor(compiled.package, options)) as executor:
            yield executor.run(name, inputs)


def assert_like_torch(compiled, name, inputs, rtol):
    """With no absolute tolerance but float's smallest normal number."""
    graph = make_case(name, "f32").graph
    expected = graph.evaluate({name: torch.from_numpy(x) for name, x in inputs.items()})
    for results in on_each_variant(compiled, name, inputs):
        for node, result, wanted in zip(graph.outputs, results, expected, strict=True):
            label = node.kwargs.get("function", node.name)
            np.testing.assert_allclose(result, wanted, rtol=rtol, atol=1.2e-38, err_msg=label)


def as_rows(values):
    return np.resize(np.float32(values), (-(-len(values) // WIDTH), WIDTH))


def graph_of(*layers):
    case = OpCase("chain", "f32")
    x = case.floats("x", WIDTH)
    for layer in layers:
        x = layer(case, x)
    case.graph.output([x])
    return case


def generated(case, **overrides):
    return generate({"main": case.graph}, LOWERINGS | overrides, cache_bits=32)


@pytest.mark.parametrize("chain", CHAINS)
def test_a_chain_is_one_loop_whose_reference_gives_the_same(chain):
    case = graph_of(chain)
    assert generated(case).labels["main"] == CHAINS[chain]
    fuse_loops(fused := case.graph.clone())
    assert_same_results(fused, case.graph, case.draw(5))


@pytest.mark.parametrize("case", [*CONFORMANCE_CASES, "chains"])
def test_each_variant_equals_the_reference(compiled, case):
    for variant in compiled.variants:
        compiled.check(case, variant)


@pytest.mark.parametrize("case", [*CONFORMANCE_CASES, "chains"])
def test_a_row_depends_on_neither_its_neighbours_nor_the_threads(compiled, case):
    inputs = {name: x.numpy() for name, x in make_case(case, "f32").draw(1000).items()}
    together = on_each_variant(compiled, case, inputs, threads=5)
    apart = on_each_variant(compiled, case, {name: x[970:973] for name, x in inputs.items()})
    for many, few in zip(together, apart, strict=True):
        assert all(np.array_equal(a[970:973], b) for a, b in zip(many, few, strict=True))


def test_layers_share_their_loops():
    few, many = (generated(graph_of(*[read_elsewhere, norm] * n)).source for n in (2, 6))
    assert 0 < few.count("static void loop_") == many.count("static void loop_")


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("mul", ["mul", "reduce_runs", "pointwise", "take_columns", "mul", "mul"]),
        ("take_columns", ["mul", "reduce_runs", "pointwise", "take_columns", "mul"]),
    ],
)
def test_an_op_that_a_plugin_overrides_joins_no_loop(op, expected):
    assert generated(graph_of(norm), **{op: partial(LOWERINGS[op])}).labels["main"] == expected


def test_generating_code_reads_no_weight():
    case = OpCase("unread", "f32")
    unread = case.graph.add_weight(Weight("*/ text", (1,), lambda: pytest.fail("it was read")))
    case.graph.output([apply(case, "exp", apply(case, "add", case.floats("x", WIDTH), unread))])
    assert "text" not in generated(case).source


def test_each_function_is_torchs_at_zero_infinity_and_nan(compiled):
    x, y = zip(*itertools.product(SPECIAL, repeat=2), strict=True)
    assert_like_torch(compiled, "each_function", {"x": as_rows(x), "y": as_rows(y)}, rtol=2e-6)


def test_each_function_keeps_its_digits_at_every_size(compiled):
    sizes = np.concatenate([np.logspace(-44, 38, 3000), np.linspace(0, 4, 3000), [88.7, 88.8]])
    x = as_rows(np.concatenate([sizes, -sizes]))
    for y in (np.full_like(x, 2), np.full_like(x, 3), np.full_like(x, -0.5)):
        assert_like_torch(compiled, "each_function", {"x": x, "y": y}, rtol=2e-6)


def test_gelu_tanh_is_right_at_every_size(compiled):
    sizes = np.concatenate([np.logspace(-44, 38.5, 3000), np.linspace(0, 12, 3000), [np.nan]])
    x = as_rows(np.concatenate([sizes, -sizes]))
    wanted = torch.nn.functional.gelu(torch.from_numpy(x).double(), approximate="tanh")
    for (result,) in on_each_variant(compiled, "gelu_tanh", {"x": x}):
        np.testing.assert_allclose(result, wanted, rtol=2e-6, atol=1e-9)


def test_a_nan_ranks_first_and_is_the_maximum(compiled):
    x = np.random.default_rng(0).choice(np.float32(SPECIAL), (50, 40))
    x[0], x[1] = np.nan, -np.inf
    assert_like_torch(compiled, "rankings", {"x": x}, rtol=0)


def test_an_index_that_is_out_of_range_counts_as_the_nearest(compiled):
    """Each row names one expert three times, which gives it more rows than the step has."""
    inputs = {name: x.numpy() for name, x in make_case("lookups", "f32").draw(32).items()}
    for wild, nearest in (([np.nan, -np.inf, -3], 0), ([np.inf, 8, 1e30], 7)):
        ids = np.tile(np.float32(wild), (32, 1))
        results = on_each_variant(compiled, "lookups", inputs | {"ids": ids})
        # With all of the share on the first of three different experts, the sum is the same.
        shares = np.pad(inputs["shares"].sum(axis=1, keepdims=True), ((0, 0), (0, 2)))
        tame = inputs | {"ids": np.tile(np.float32([nearest, 3, 4]), (32, 1)), "shares": shares}
        graph = make_case("lookups", "f32").graph
        _, blended = graph.evaluate({name: torch.from_numpy(x) for name, x in tame.items()})
        for runs, experts in results:
            assert np.array_equal(runs, np.tile(inputs["x"][:, 3 * nearest :][:, :3], 3))
            np.testing.assert_allclose(experts, blended, rtol=2e-5, atol=2e-5)
