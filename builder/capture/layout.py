"""Follows a tensor through views and transposes, so that the graph needs none.

flatten.py has a worked example.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map_only

from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import Graph, value_of, width_of
from aotpack.builder.passes.columns import join, take
from aotpack.builder.weights import Weight

MIXES_TOKENS = "it mixes tokens, or treats some unlike others, which only attention and scans may"


class Layout:
    def __init__(self, node: fx.Node, rows: int, indices: Tensor) -> None:
        self.node = node
        self.rows = rows  # the node's, at the example's sizes
        self.indices = indices  # row * width + column, in the shape of the exported tensor

    @classmethod
    def plain(cls, node: fx.Node, rows: int, width: int) -> "Layout":
        return cls(node, rows, torch.arange(rows * width).view(rows, width))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.indices.shape)

    @property
    def is_in_order(self) -> bool:
        return self.indices.flatten().equal(torch.arange(self.indices.numel()))

    @property
    def row_numbers(self) -> Tensor:
        return self.indices // width_of(self.node)

    def over(self, node: fx.Node) -> "Layout":
        """The result of an op that leaves every element where it was."""
        return Layout(node, self.rows, self.indices)

    def viewed(self, indices: Tensor) -> "Layout":
        return Layout(self.node, self.rows, indices)


class Result(NamedTuple):
    """What a rule is told of the tensor that it must give."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def as_floats(graph: Graph, layout: Layout) -> Layout:
    node = layout.node
    if value_of(node).dtype != "int32":
        return layout
    return layout.over(graph.add_op("to_float", width_of(node), x=node))


def rearranged(graph: Graph, op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Runs an op that only moves elements, on its operands' indices."""
    operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Layout)]
    whole, starts = operands[0].node, {operands[0].node: 0}
    if len(by_node := {x.node: x for x in operands}) > 1:
        nodes = [as_floats(graph, x).node for x in by_node.values()]
        if len({value_of(node).rows for node in nodes}) > 1:
            raise UnsupportedModelError(MIXES_TOKENS)
        whole = join(graph, nodes)
        starts = dict(zip(by_node, accumulate(map(width_of, nodes), initial=0), strict=False))

    def indices_in_whole(x: Layout) -> Tensor:
        if x.node is whole:
            return x.indices.contiguous()
        moved = x.indices + x.row_numbers * (width_of(whole) - width_of(x.node)) + starts[x.node]
        return moved.contiguous()

    args, kwargs = tree_map_only(Layout, indices_in_whole, (args, kwargs))
    return tree_map_only(Tensor, lambda x: Layout(whole, operands[0].rows, x), op(*args, **kwargs))


def arranged_like(graph: Graph, layout: Layout, model: Layout) -> fx.Node:
    """A node that has each element where `model`, which fills its own node, has its."""
    if value_of(layout.node).rows != value_of(model.node).rows:
        raise UnsupportedModelError(MIXES_TOKENS)
    return take(graph, layout.node, _columns_at(layout, model.indices))


def narrowed(graph: Graph, layout: Layout) -> Layout:
    """The same tensor over a node that has each of its elements once, and no others."""
    width, count = width_of(layout.node), layout.indices.numel() // layout.rows
    if count == width and layout.is_in_order:
        return layout
    rows, columns = layout.row_numbers, layout.indices % width
    places = rows * count + columns - (columns.min() if count else 0)
    if count and places.max() < places.numel() and places.flatten().bincount().max() == 1:
        return _moved(graph, layout, places)
    return _by_row(graph, layout)


def as_matrix(graph: Graph, layout: Layout) -> Layout:
    """The same tensor over a node whose rows are its last axis."""
    layout = _moved(graph, layout, torch.arange(layout.indices.numel()).view(layout.shape))
    width, wanted = width_of(layout.node), layout.shape[-1]
    run = wanted // width
    if wanted % width or value_of(layout.node).rows.multiple % run:
        raise UnsupportedModelError(MIXES_TOKENS)
    if run == 1:
        return layout
    return Layout(graph.add_regroup(layout.node, wanted), layout.rows // run, layout.indices)


def in_runs(graph: Graph, layout: Layout) -> Layout:
    """The same tensor over a node in which its last axis is runs of adjacent columns."""
    rows, run = layout.row_numbers, layout.shape[-1]
    if (rows != rows[..., :1]).any():
        return as_matrix(graph, layout)
    narrow = narrowed(graph, layout)
    starts = narrow.indices[..., :1]
    if (starts % run == 0).all() and (narrow.indices == starts + torch.arange(run)).all():
        return narrow
    return _by_row(graph, layout)


def as_row(constant: Weight, layout: Layout) -> Weight:
    """The vector that, repeated for each row of the node, is `constant` broadcast to `layout`."""
    count = torch.Size(constant.shape).numel()
    first = same_in_each_row(torch.arange(count).view(constant.shape), layout)
    if constant.shape == (count,) and first.equal(torch.arange(count)):
        return constant
    name = f"{constant.name}[{len(first)}]"
    return Weight(name, (len(first),), lambda: constant.values().flatten()[first])


def same_in_each_row(numbers: Tensor, layout: Layout) -> Tensor:
    """One row of the node, if it held `numbers` in place of the tensor."""
    return _one_row(_placed(numbers, layout.indices, layout.rows))


def _by_row(graph: Graph, layout: Layout) -> Layout:
    """Each row gets its elements in the tensor's own order."""
    order = layout.row_numbers.flatten().argsort(stable=True)
    return _moved(graph, layout, _placed(torch.arange(len(order)), order, 1).view(layout.shape))


def _moved(graph: Graph, layout: Layout, places: Tensor) -> Layout:
    return Layout(take(graph, layout.node, _columns_at(layout, places)), layout.rows, places)


def _columns_at(layout: Layout, places: Tensor) -> list[int]:
    width = width_of(layout.node)
    row_starts = torch.arange(layout.rows)[:, None] * width
    return _one_row(_placed(layout.indices, places, layout.rows) - row_starts).tolist()


def _placed(numbers: Tensor, places: Tensor, rows: int) -> Tensor:
    if not places.numel() or places.numel() % rows:
        raise UnsupportedModelError(MIXES_TOKENS)
    result = torch.empty(places.numel(), dtype=torch.int64)
    result[places.flatten()] = numbers.expand(places.shape).flatten()
    return result.view(rows, -1)


def _one_row(matrix: Tensor) -> Tensor:
    if (matrix != matrix[0]).any():
        raise UnsupportedModelError(MIXES_TOKENS)
    return matrix[0].clone()
