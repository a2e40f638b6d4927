"""Rules for products of matrices."""

from collections.abc import Callable
from typing import Any

import torch

from aotpack.builder.capture.layout import Layout, Result, as_floats, in_runs
from aotpack.builder.capture.rules.scores import Scores, is_across_tokens
from aotpack.builder.graph import Graph, width_of
from aotpack.builder.passes.columns import join
from aotpack.builder.weights import Matrix, Weight

aten = torch.ops.aten


def _linear(graph: Graph, _: Result, x: Any, weight: Any, bias: Any = None) -> Any:
    """A layer that takes each head apart is as many layers, with the same weights."""
    if isinstance(weight, Layout) or isinstance(bias, Layout):
        return NotImplemented
    x, matrix = in_runs(graph, as_floats(graph, x)), Matrix.of(weight)
    outputs, inputs = matrix.shape
    parts = (graph.add_columns(x.node, i, i + inputs) for i in range(0, width_of(x.node), inputs))
    products = [graph.add_op("linear", outputs, x=part, weight=matrix, bias=bias) for part in parts]
    indices = x.indices[..., :1] // inputs * outputs + torch.arange(outputs)
    node = join(graph, products)
    return Layout(node, x.rows, indices if len(weight.shape) > 1 else indices[..., 0])


def _matmul(graph: Graph, result: Result, x: Any, other: Any) -> Any:
    if isinstance(other, Weight) and len(other.shape) <= 2:
        return _linear(graph, result, x, other.swapped() if len(other.shape) == 2 else other)
    if isinstance(x, Layout) and is_across_tokens(x, other):
        return Scores(x, other.viewed(other.indices.mT))
    return NotImplemented


def _addmm(graph: Graph, result: Result, bias: Any, x: Any, other: Any, **factors: float) -> Any:
    is_plain = set(factors.values()) <= {1} and bias.shape == other.shape[1:]
    if is_plain and isinstance(other, Weight):
        return _linear(graph, result, x, other.swapped(), bias)
    return NotImplemented


RULES: dict[Any, Callable[..., Any]] = {
    aten.linear: _linear,
    **dict.fromkeys((aten.matmul, aten.mm, aten.bmm), _matmul),
    aten.addmm: _addmm,
}
