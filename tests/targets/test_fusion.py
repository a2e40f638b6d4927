"""A target's rules fuse what they should, and the fused ops' references give the same results."""

from dataclasses import replace

import pytest
from torch.nn import functional

from aotpack.builder import ops
from aotpack.builder.conformance.op_case import OpCase, column
from aotpack.builder.graph import Rows, Value, matrix_of, set_matrix
from aotpack.targets.cpu.build import lowerings as cpu
from aotpack.targets.cuda.build import lowerings as cuda
from support.graphs import assert_same_results, flattened, normal, op_names

WIDE, SQUARE, SCALES = normal(128, 64) / 8, normal(64, 64) / 8, normal(64)
LINEAR = "linear_with_epilogue"


def norm(x):
    return ops.rms_norm(x, SCALES, 1e-5)


def layer(x):
    return functional.linear(x, SQUARE, SCALES)


def mlp(x):
    return x + layer(ops.gated_activation(functional.linear(norm(x), WIDE), "silu"))


def fused(target, function, weights="f32", **overrides):
    graph = flattened(function, x=64)
    for node in graph.calls("linear"):
        set_matrix(node, replace(matrix_of(node), format=weights))
    result, lowerings = target.RULES.apply("decoder", graph, target.LOWERINGS | overrides)
    assert lowerings.keys() >= set(op_names(result))
    assert_same_results(result, graph, {"x": normal(5, 64)})
    return result


def kernels(graph):
    return [name for name in op_names(graph) if name != "result"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (mlp, ["linear_with_norm", LINEAR]),
        (lambda x: layer(x).relu().tanh(), [LINEAR, "activation"]),
        (lambda x: (layer(x) + x).relu(), [LINEAR, "activation"]),
        (lambda x: layer(x) + x + x, [LINEAR, "add"]),
        (lambda x: layer(x) + SCALES, [LINEAR]),
        (lambda x: (y := layer(x)) + y, [LINEAR, "add"]),
        (lambda x: (y := layer(x)).relu() * y, [LINEAR, "activation", "mul"]),
        (lambda x: layer(y := norm(x)) * y, ["linear_with_norm", "mul"]),
        (lambda x: layer(y := norm(x)) + y, ["rms_norm", LINEAR]),
        (lambda x: (y := norm(x)).relu() * layer(y), ["rms_norm", "activation", LINEAR, "mul"]),
    ],
)
def test_cpu_fuses_only_what_nothing_else_needs_first(function, expected):
    assert kernels(fused(cpu, function)) == expected


def test_an_op_that_a_plugin_overrides_is_not_fused():
    graph = fused(cpu, mlp, rms_norm=lambda *_, **__: None)
    assert kernels(graph) == ["rms_norm", LINEAR, LINEAR]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: norm(x + layer(x)), ["linear", "add_with_norm"]),
        (
            lambda x: (y := x + layer(x)).relu() * norm(y),
            ["linear", "add_with_norm", "activation", "mul"],
        ),
        (lambda x: norm(x + SCALES), ["add", "rms_norm"]),
        (lambda x: ops.rms_norm(x + x, SCALES[:16], 1e-5), ["add", "rms_norm"]),
    ],
)
def test_cuda_fuses_a_sum_of_two_values_with_a_norm_of_whole_rows(function, expected):
    assert kernels(fused(cuda, function)) == expected


def rotary_attention():
    """Heads of 12, each normalized and then rotated."""
    case = OpCase("attention", "f32")
    op, table = case.graph.add_op, case.floats("table", 12)
    q, k, v = (case.floats(name, 24) for name in "qkv")
    normed = (op("rms_norm", 24, x=x, weight=case.weight(12), epsilon=1e-5) for x in (q, k))
    q, k = (op("apply_rotary_emb", 24, x=x, table=table, head_dim=12) for x in list(normed))
    bounds = case.graph.add_input("cu_seqlens", Value(Rows("bounds"), 1, "int32"))
    options = {"cu_seqlens": bounds, "head_dim": 12, "scale": 0.3}
    case.graph.output([op("mm_encoder_attention", 24, q=q, k=k, v=v, **options)])
    return case.graph, case.draw(7) | {"cu_seqlens": column([0, 3, 7])}


PADDED = [*["resize_heads"] * 3, "mm_encoder_attention", "resize_heads"]


@pytest.mark.parametrize(
    ("target", "overridden", "expected"),
    [
        (cpu, None, ["rms_norm", "rms_norm", "mm_encoder_attention_with_rotary"]),
        (cuda, None, [*["rms_norm_with_rotary"] * 2, *PADDED]),
        # An override may call the built-in lowering, whose kernel takes only padded heads.
        (cuda, "mm_encoder_attention", [*["rms_norm_with_rotary"] * 2, *PADDED]),
    ],
)
def test_rotary_joins_a_neighbour_and_heads_are_padded(target, overridden, expected):
    graph, inputs = rotary_attention()
    overrides = {overridden: lambda *_, **__: None} if overridden else {}
    result, _ = target.RULES.apply("vision", graph, target.LOWERINGS | overrides)
    assert op_names(result) == expected
    assert_same_results(result, graph, inputs)
