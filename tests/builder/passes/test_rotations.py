"""Rotations as models spell them, of 3 heads that are 8 wide."""

import pytest
import torch
from torch.nn import functional

from aotpack.builder import ops
from aotpack.builder.passes.simplify import simplify
from support.graphs import assert_same_results, flattened, normal, op_names

WEIGHT = normal(24, 10)


def halves(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos.repeat(1, 1, 2) + torch.cat([-second, first], dim=-1) * sin.repeat(1, 1, 2)


def neighbours(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(2)


def as_complex(x, cos, sin):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(cos, sin)).flatten(2)


def in_part(rotate, at_the_end):
    def function(x, cos, sin):
        first, second = x.chunk(2, dim=-1)
        parts = (
            (first, rotate(second, cos, sin)) if at_the_end else (rotate(first, cos, sin), second)
        )
        return torch.cat(parts, dim=-1)

    return function


def simplified(rotate, pairs):
    def function(x, positions):
        table = ops.rotary_table(positions, normal_frequencies, 1.1)
        heads = functional.linear(x, WEIGHT).unflatten(1, (3, 8))
        return rotate(heads, *table[:, None].chunk(2, dim=-1)).flatten(1)

    normal_frequencies = normal(1, pairs)
    graph = flattened(function, x=10, positions=1)
    simplify("rotation", result := graph.clone())
    assert_same_results(result, graph, {"x": normal(5, 10), "positions": normal(5, 1)})
    return op_names(result)


@pytest.mark.parametrize(
    ("rotate", "pairs", "moves_back"),
    [
        (halves, 4, False),
        (in_part(halves, at_the_end=False), 2, False),
        (neighbours, 4, True),
        (as_complex, 4, True),
        (in_part(neighbours, at_the_end=True), 2, True),
        (lambda x, cos, sin: halves(x, cos, -sin), 4, True),
    ],
)
def test_any_spelling_becomes_one_op_and_a_shuffle_of_the_weights(rotate, pairs, moves_back):
    expected = ["apply_rotary_emb", "linear", "rotary_table", *["take_columns"] * moves_back]
    assert sorted(simplified(rotate, pairs)) == expected


@pytest.mark.parametrize(
    "almost",
    [
        lambda x, cos, sin: x * cos.repeat(1, 1, 2) + x.roll(4, dims=-1) * sin.repeat(1, 1, 2),
        lambda x, cos, sin: halves(x, cos, sin.flip(-1)),
        lambda x, cos, sin: halves(x, cos, cos),
        lambda x, cos, sin: torch.cat(
            [halves(x[:, :1], cos, sin), neighbours(x[:, 1:], cos, -sin)], 1
        ),
    ],
)
def test_what_only_looks_like_one_keeps_its_results(almost):
    assert "rotary_table" in simplified(almost, 4)
