"""A target's rules fuse what they should, and the fused ops' references give the same results."""

from dataclasses import replace

import pytest
from torch.nn import functional

from aotpack.builder import ops
from aotpack.builder.graph import matrix_of, set_matrix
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


@pytest.mark.parametrize(("weights", "written_as"), [("f32", None), ("int8", "int8")])
def test_cpu_writes_integers_between_two_quantized_layers(weights, written_as):
    first, second = fused(cpu, mlp, weights).calls("linear_with_norm", LINEAR)
    assert first.kwargs["quantize_for"] == written_as
    assert second.kwargs["quantized_input"] == bool(written_as)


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
