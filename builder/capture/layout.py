"""Follows a tensor through views and transposes, so that the graph needs none.

Every exported tensor is some arrangement of the elements of one flat value. Its `Layout` holds,
at the example's sizes, where each element lies in that value. A layout op acts on that index
alone. An op that computes then checks that the arrangement is one that it can take.
"""

from typing import NamedTuple

import torch
from torch import Tensor, fx

from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import Graph, value_of, width_of
from aotpack.builder.weights import Weight


class Layout(NamedTuple):
    node: fx.Node
    rows: int  # the node's, at the example's sizes
    places: Tensor  # row * width + column, in the shape of the exported tensor

    @classmethod
    def plain(cls, node: fx.Node, rows: int, width: int) -> "Layout":
        return cls(node, rows, torch.arange(rows * width).view(rows, width))

    @property
    def is_in_order(self) -> bool:
        return self.places.flatten().equal(torch.arange(self.places.numel()))


def narrowed(graph: Graph, layout: Layout) -> Layout:
    """The same tensor over a node that has only its columns, each element there exactly once."""
    width = width_of(layout.node)
    if layout.places.numel() == layout.rows * width and layout.is_in_order:
        return layout
    rows, columns = layout.places // width, layout.places % width
    start, end = int(columns.min()), int(columns.max()) + 1
    places = rows * (end - start) + columns - start
    if not places.flatten().sort().values.equal(torch.arange(layout.rows * (end - start))):
        raise UnsupportedModelError("it picks or repeats elements in a way that no op expresses")
    return Layout(graph.add_columns(layout.node, start, end), layout.rows, places)


def as_matrix(graph: Graph, layout: Layout) -> Layout:
    """The same tensor over a node whose rows are its last axis."""
    layout = narrowed(graph, layout)
    width, wanted = width_of(layout.node), layout.places.shape[-1]
    joined = wanted // width
    if not layout.is_in_order or wanted % width or value_of(layout.node).rows.multiple % joined:
        raise UnsupportedModelError("it mixes tokens, or splits one, in a way that no op expresses")
    if joined == 1:
        return layout
    return Layout(graph.add_regroup(layout.node, wanted), layout.rows // joined, layout.places)


def in_runs(graph: Graph, layout: Layout) -> Layout:
    """The same tensor over a node in which its last axis is runs of adjacent columns."""
    layout = narrowed(graph, layout)
    span = layout.places.shape[-1]
    if span > width_of(layout.node):
        return as_matrix(graph, layout)
    if width_of(layout.node) % span or not (layout.places % span == torch.arange(span)).all():
        raise UnsupportedModelError("it normalizes across tokens or across heads")
    return layout


def as_row(constant: Weight, layout: Layout) -> Weight:
    """The vector that, repeated for each row of the node, is `constant` broadcast to `layout`."""
    count = torch.Size(constant.shape).numel()
    sources = torch.empty(layout.places.numel(), dtype=torch.int64)
    broadcast = torch.arange(count).view(constant.shape).expand(layout.places.shape)
    sources[layout.places.flatten()] = broadcast.flatten()
    first, *others = sources.view(layout.rows, -1)
    if not all(row.equal(first) for row in others):
        raise UnsupportedModelError("it uses a constant that differs from token to token")
    if constant.shape == (count,) and first.equal(torch.arange(count)):
        return constant
    name = f"{constant.name}[{len(first)}]"
    return Weight(name, (len(first),), lambda: constant.values().flatten()[first])
