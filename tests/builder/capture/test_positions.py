"""What a layer derives from the number of tokens: positions, masks and biases."""

import pytest
import torch
from torch.export import Dim

from aotpack.builder import UnsupportedModelError
from aotpack.builder.capture.attention import MASK
from aotpack.builder.capture.flatten import flatten
from aotpack.builder.graph import PAGING, Rows, Value
from support.graphs import Function, normal

LONGEST, TOKENS = 64, 40
TABLE, SLOPES = normal(LONGEST, 12), torch.tensor([0.5, 0.25, 0.125])[:, None, None]


def decoder_of(function):
    """The graph of a function of x, among a decoder's inputs."""
    ids = Value(Rows("tokens"), 1, "int32", LONGEST)
    inputs = {"x": Value(Rows("tokens"), 12), "token_ids": ids, "positions": ids, **PAGING}
    sizes = {"tokens": 7, "bounds": 11, "requests": 13, "blocks": 17}
    examples = [torch.zeros(sizes[value.rows.size], value.width or 1) for value in inputs.values()]
    shapes = [{0: Dim("tokens", min=2, max=LONGEST - 1)}] + [None] * (len(inputs) - 1)
    module = Function(lambda x, *_: function(x))
    program = torch.export.export(module, (examples,), dynamic_shapes=(shapes,))
    return flatten(program, inputs, sizes, weight_named=None)


def assert_same_in_two_steps(function):
    graph, x = decoder_of(function), normal(TOKENS, 12)
    kept = {"cache": torch.zeros(1, 2, 3, 16, 12), "block_table": torch.tensor([[2, 0, 1]])}
    for start, end in (0, 25), (25, TOKENS):
        step = {
            "x": x[start:end],
            **dict.fromkeys(("token_ids", "positions"), torch.arange(start, end)[:, None]),
            "query_starts": torch.tensor([[0], [end - start]]),
            "context_lengths": torch.tensor([[end]]),
        }
        torch.testing.assert_close(graph.evaluate(step | kept), [function(x)[start:end]])


def attention(change):
    """`change` takes the scores, transformers' causal mask and the positions."""

    def function(x):
        heads, count = x.view(-1, 3, 4).transpose(0, 1)[None], x.shape[0]
        scores = change(heads @ heads.mT / 2, MASK(count, True, 0, 0), torch.arange(count))
        return (scores.softmax(dim=-1) @ heads.cos())[0].transpose(0, 1).flatten(1)

    return function


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + TABLE[: x.shape[0]],
        lambda x: x * torch.arange(2, x.shape[0] + 2).float().log()[:, None],
        attention(lambda scores, mask, at: scores + mask + SLOPES * at),
        attention(lambda scores, mask, at: scores.masked_fill(at > at[:, None], -torch.inf)),
        attention(lambda scores, mask, at: scores.masked_fill(~(mask == 0).triu(-19), -torch.inf)),
    ],
    ids=["a table", "a count", "ALiBi", "a mask of its own", "a window cut from the mask"],
)
def test_a_later_step_goes_on_from_its_positions(function):
    assert_same_in_two_steps(function)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda scores, mask, at: scores, "not causal"),
        (lambda scores, mask, at: scores + mask + at * 8 / at.shape[0], "no window and no ALiBi"),
        (lambda scores, mask, at: scores + mask + SLOPES * at.sqrt(), "no window and no ALiBi"),
    ],
)
def test_any_other_mask_or_bias_is_refused(change, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        decoder_of(attention(change))
