"""Small graphs, made from plain PyTorch functions as a model's are."""

import torch
from torch.export import Dim

from aotpack.builder.capture.flatten import flatten
from aotpack.builder.graph import Rows, Value, op_name

_EXAMPLE_TOKENS = 7


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensors):
        return self.function(*tensors)


def flattened(function, **widths):
    """The graph of a function of matrices. Any tensor that it closes over is a weight."""
    tokens = Dim("tokens", min=2)
    examples = [torch.zeros(_EXAMPLE_TOKENS, width) for width in widths.values()]
    program = torch.export.export(
        Function(function), (examples,), dynamic_shapes=([{0: tokens}] * len(widths),)
    )
    inputs = {name: Value(Rows("tokens"), width) for name, width in widths.items()}
    return flatten(program, inputs, {"tokens": _EXAMPLE_TOKENS}, weight_named=None)


def op_names(graph):
    return [op_name(node) for node in graph.calls()]


def assert_same_results(graph, expected, inputs):
    torch.testing.assert_close(graph.evaluate(inputs), expected.evaluate(inputs))
