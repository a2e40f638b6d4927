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
    "columns in another order are taken": (
        lambda x: x + x.view(-1, 3, 4).transpose(1, 2).flatten(1),
        ["take_columns", "add"],
    ),
    "columns roll": (lambda x: x + x.roll(7, dims=1), ["take_columns", "add"]),
    "results join": (lambda x: torch.cat([x, layer(x)], dim=1), ["linear", "join_columns"]),
    "a matrix of [inputs, outputs] is a layer": (
        lambda x: torch.addmm(BIAS, x, SQUARE),
        ["linear"],
    ),
    "a reduction takes runs": (lambda x: heads_first(x).amax(dim=2).T, ["reduce_runs"]),
    "ops on weights fold": (lambda x: functional.linear(x, (SQUARE.T * 2).exp()), ["linear"]),
    "one column is broadcast": (
        lambda x: x * x[:, :1].tanh(),
        ["columns", "activation", "take_columns", "mul"],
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


def written_in_place(x):
    y = x.new_empty(x.shape[0], 2, 12)
    first = y[:, 0]
    y[:, 0], y[:, 1, :5] = x, layer(x)[:, 7:]
    y[:, 1, 5:].fill_(2).mul_(x[:, :7])
    y[..., ::3] += 1
    return torch.cat([y.flatten(1), first], dim=1)


def routed_by_groups(x):
    groups = x.view(-1, 4, 3).topk(2)[0].sum(dim=-1)
    allowed = torch.zeros_like(groups).scatter_(1, groups.topk(2)[1], 1).repeat_interleave(3, dim=1)
    ids = x.masked_fill(~allowed.bool(), -torch.inf).topk(3)[1]
    return x.gather(1, ids) * BIAS[ids]


def turned_as_complex(x):
    pairs, angles = torch.view_as_complex(x.view(-1, 6, 2)), x[:, :6]
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(1)


def written_in_a_region(x):
    y = x * 1
    view = y[:, 2:]
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        y[:, :4].mul_(2)
    return view + y[:, :10]


def written_into_whole_numbers(x):
    whole = (x * 3).long()
    whole[:, :4] = x[:, 4:8] * 3
    return (whole + (x * 3).sum(dim=1, keepdim=True, dtype=torch.int64)).float()


UNRECOGNIZED = {
    "writes in a region": written_in_a_region,
    "writes that cast": written_into_whole_numbers,
    "constants that are cast": lambda x: (
        x * 10 ** -torch.arange(12).float() + (1 - (BIAS > 0).float())
    ),
    "a negative index": lambda x: BIAS[(x > 0).long() - 1],
    "small arguments": lambda x: ((x / 1e8).log1p() + (x / 1e7).expm1()) * 1e7,
    "infinities": lambda x: functional.pad(x, (0, 1), value=-torch.inf).cumsum(dim=1).exp(),
    "writes through views": written_in_place,
    "a router with groups": routed_by_groups,
    "complex numbers": turned_as_complex,
    "a layer for each head": lambda x: functional.linear(x.view(-1, 3, 4), SQUARE[:, :4]).flatten(
        1
    ),
    "a norm across heads": lambda x: functional.layer_norm(x.view(-1, 3, 4).mT, [3]).flatten(1),
    "a norm of two axes": lambda x: functional.layer_norm(x.view(-1, 3, 4), [3, 4]).flatten(1),
    "a token's own matrices": lambda x: (x.view(-1, 3, 4) @ x.view(-1, 4, 3)).flatten(1),
    "einsum": lambda x: torch.einsum("thd,hde->the", x.view(-1, 3, 4), SQUARE[:4].view(3, 4, 4))[
        :, 1
    ],
    "padding": lambda x: functional.pad(x.view(-1, 3, 4), (2, -1, 0, 1), value=0.5).flatten(1),
    "a constant for each token": lambda x: torch.cat([x, HEAD.expand(x.shape[0], -1)], dim=1),
    "a sort": lambda x: x.sort(dim=1)[0].cumsum(dim=1) + x.argmax(dim=1, keepdim=True),
    "whole numbers": lambda x: ((x * 9).long() // 4 + (x * 9).long() % 4).float() + (x * 3).round(),
    "an option that an op of ours lacks": lambda x: functional.softplus(x, beta=2),
    "torch's own decompositions": lambda x: functional.mish(x).clip(-1, 1) * functional.elu(x),
}


@pytest.mark.parametrize("name", UNRECOGNIZED)
def test_what_no_rule_knows_falls_through_to_primitives(name):
    function, x = UNRECOGNIZED[name], normal(5, 12)
    torch.testing.assert_close(flattened(function, x=12).evaluate({"x": x}), [function(x)])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x - x.mean(dim=0), "it mixes tokens"),
        (lambda x: x.cumsum(dim=0), "it mixes tokens"),
        (lambda x: x.roll(1, dims=0), "it mixes tokens"),
        (lambda x: x.roll(7, dims=0), "it mixes tokens"),  # a whole turn of the example's
        (lambda x: x * x[:1], "it mixes tokens"),
        (lambda x: x.softmax(dim=0), "it mixes tokens"),
        (lambda x: (x @ x.T).relu() @ x, "in a way that attention does not"),
        (lambda x: x / x.shape[0], "depends on how many tokens"),
        (lambda x: x / x.new_full((1,), x.shape[0]), "depends on how many tokens"),
        (lambda x: x.round(decimals=1), "it uses aten.round"),
        (lambda x: x.bfloat16().float(), "rounds its activations to torch.bfloat16"),
        (lambda x: (x.long() * 2654435761).float(), "multiplies whole numbers"),
        (lambda x: x.lgamma(), "it uses aten.lgamma"),
    ],
)
def test_what_no_op_expresses_is_refused_with_the_reason(function, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        flattened(function, x=12)
