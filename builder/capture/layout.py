"""Follows a tensor through views and transposes, so that the graph needs none.

flatten.py has a worked example.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import Graph, arguments_of, op_name, value_of, weight_of, width_of
from aotpack.builder.weights import Matrix, Weight


class Layout(NamedTuple):
    node: fx.Node
    rows: int  # the node's, at the example's sizes
    indices: Tensor  # row * width + column, in the shape of the exported tensor

    @classmethod
    def plain(cls, node: fx.Node, rows: int, width: int) -> "Layout":
        return cls(node, rows, torch.arange(rows * width).view(rows, width))

    @property
    def is_in_order(self) -> bool:
        return self.indices.flatten().equal(torch.arange(self.indices.numel()))


def narrowed(graph: Graph, layout: Layout) -> Layout:
    """The same tensor over a node that has only its columns, each element there exactly once."""
    width = width_of(layout.node)
    if layout.indices.numel() == layout.rows * width and layout.is_in_order:
        return layout
    if width == 1 and (copies := _copies_in_a_row(layout)) > 1:
        return _broadcast(graph, layout, copies)
    rows, columns = layout.indices // width, layout.indices % width
    used = list(dict.fromkeys(columns[rows == 0].tolist()))
    is_a_run = bool(used) and max(used) - min(used) + 1 == len(used)
    new_columns = torch.full((width,), -layout.indices.numel())
    new_columns[sorted(used) if is_a_run else used] = torch.arange(len(used))
    indices = rows * len(used) + new_columns[columns]
    is_whole = indices.flatten().sort().values.equal(torch.arange(layout.rows * len(used)))
    if is_whole and is_a_run:
        return Layout(
            graph.add_columns(layout.node, min(used), max(used) + 1), layout.rows, indices
        )
    if is_whole and op_name(layout.node) == "linear":
        return Layout(_linear_of_outputs(graph, layout.node, used), layout.rows, indices)
    raise UnsupportedModelError("it picks or repeats elements in a way that no op expresses")


def _linear_of_outputs(graph: Graph, linear: fx.Node, outputs: list[int]) -> fx.Node:
    """A shuffle of a layer's outputs costs nothing as one of its weight's rows."""
    x, weight, bias = (arguments_of(linear)[name] for name in ("x", "weight", "bias"))
    (part,) = weight_of(weight).parts
    matrix = Matrix((part.pick_rows(outputs),))
    bias = bias and weight_of(bias).pick_rows(outputs)
    return graph.add_op("linear", len(outputs), x=x, weight=matrix, bias=bias)


def _copies_in_a_row(layout: Layout) -> int:
    """How often each row's one element comes, if that is all that the tensor holds, and else 0."""
    copies = layout.indices.numel() // layout.rows
    is_plain = layout.indices.flatten().equal(torch.arange(layout.rows).repeat_interleave(copies))
    return copies if is_plain and value_of(layout.node).dtype == "float32" else 0


def _broadcast(graph: Graph, layout: Layout, width: int) -> Layout:
    """As a product with ones, which needs no op of its own."""
    ones = Matrix((Weight.of(f"ones[{width}, 1]", torch.ones(width, 1)),))
    node = graph.add_op("linear", width, x=layout.node, weight=ones, bias=None)
    return Layout(node, layout.rows, torch.arange(layout.rows * width).view(layout.indices.shape))


def joined(parts: Sequence[Layout], dim: int = 0) -> Layout:
    if any(part.node is not parts[0].node for part in parts):
        raise UnsupportedModelError("it joins the results of several ops (aten.cat)")
    return parts[0]._replace(indices=torch.cat([part.indices for part in parts], dim))


def as_matrix(graph: Graph, layout: Layout) -> Layout:
    """The same tensor over a node whose rows are its last axis."""
    layout = narrowed(graph, layout)
    width, wanted = width_of(layout.node), layout.indices.shape[-1]
    run = wanted // width
    if not layout.is_in_order or wanted % width or value_of(layout.node).rows.multiple % run:
        raise UnsupportedModelError("it mixes tokens, or splits one, in a way that no op expresses")
    if run == 1:
        return layout
    return Layout(graph.add_regroup(layout.node, wanted), layout.rows // run, layout.indices)


def in_runs(graph: Graph, layout: Layout) -> Layout:
    """The same tensor over a node in which its last axis is runs of adjacent columns."""
    layout = narrowed(graph, layout)
    span = layout.indices.shape[-1]
    if span > width_of(layout.node):
        return as_matrix(graph, layout)
    if width_of(layout.node) % span or not (layout.indices % span == torch.arange(span)).all():
        raise UnsupportedModelError("it normalizes across tokens or across heads")
    return layout


def as_row(constant: Weight, layout: Layout) -> Weight:
    """The vector that, repeated for each row of the node, is `constant` broadcast to `layout`."""
    count = torch.Size(constant.shape).numel()
    sources = torch.empty(layout.indices.numel(), dtype=torch.int64)
    broadcast = torch.arange(count).view(constant.shape).expand(layout.indices.shape)
    sources[layout.indices.flatten()] = broadcast.flatten()
    first, *others = sources.view(layout.rows, -1)
    if not all(row.equal(first) for row in others):
        raise UnsupportedModelError("it uses a constant that differs from token to token")
    if constant.shape == (count,) and first.equal(torch.arange(count)):
        return constant
    name = f"{constant.name}[{len(first)}]"
    return Weight(name, (len(first),), lambda: constant.values().flatten()[first])
