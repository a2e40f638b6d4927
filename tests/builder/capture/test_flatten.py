"""Each function is exported and flattened at 7 tokens, and its graph is run at 5."""

import pytest
import torch
from torch.nn import functional

from aotpack.builder import UnsupportedModelError, ops
from support.graphs import flattened, normal, op_names

SQUARE, BIAS, HEAD = normal(12, 12), normal(12), normal(4)


def layer(x):
    return functional.linear(x, SQUARE, BIAS)


def heads_first(x):
    return x.view(-1, 3, 4).transpose(0, 1)


def tokens_first(x):
    return x.transpose(0, 1).flatten(1)


FUNCTIONS = {
    "views leave no op": (lambda x: layer(tokens_first(heads_first(x)).clone()), ["linear"]),
    "a norm of each head": (
        lambda x: layer(tokens_first(ops.rms_norm(heads_first(layer(x)), HEAD, 1e-5))),
        ["linear", "rms_norm", "linear"],
    ),
    "an activation in any layout": (
        lambda x: tokens_first(functional.silu(heads_first(x))),
        ["activation"],
    ),
    "a constant is spread over a row": (lambda x: tokens_first(heads_first(x) * HEAD), ["mul"]),
    "a split takes columns": (
        lambda x: torch.mul(*x.chunk(2, dim=-1)),
        ["columns", "columns", "mul"],
    ),
    "a layer's shuffled outputs go into its weight": (
        lambda x: layer(x).view(-1, 3, 4)[..., :2].flatten(1),
        ["linear"],
    ),
    "ops on weights fold": (lambda x: functional.linear(x, (SQUARE.T * 2).exp()), ["linear"]),
    "one column is broadcast": (
        lambda x: x * x[:, :1].tanh(),
        ["columns", "activation", "linear", "mul"],
    ),
    "pieces of one value join again": (
        lambda x: layer(torch.cat(x.split([5, 7], dim=1), dim=1)),
        ["linear"],
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_graph_computes_what_the_function_does(name):
    function, expected_ops = FUNCTIONS[name]
    graph, x = flattened(function, x=12), normal(5, 12)
    torch.testing.assert_close(graph.evaluate({"x": x}), [function(x)])
    assert op_names(graph) == expected_ops


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (
            lambda x: functional.linear(x.view(-1, 4), SQUARE[:, :4]),
            "it mixes tokens, or splits one",
        ),
        (lambda x: x.view(-1, 3, 4)[..., :2].flatten(1).relu(), "it picks or repeats elements"),
        (
            lambda x: functional.layer_norm(x.view(-1, 3, 4).transpose(1, 2), [3]),
            "across tokens or across heads",
        ),
        (lambda x: x + x.view(-1, 3, 4).transpose(1, 2).flatten(1), "arranged differently"),
        (lambda x: torch.cat([x, layer(x)], dim=1), "it joins the results of several ops"),
        (lambda x: functional.softplus(x, beta=2), "its softplus has a beta of its own"),
        (lambda x: x.cumsum(dim=0), "it uses aten.cumsum"),
    ],
)
def test_what_no_op_expresses_is_refused_with_the_reason(function, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        flattened(function, x=12)
