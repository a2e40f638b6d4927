"""Ops written in terms of others, for a target that has no lowering of its own for them."""

from collections.abc import Callable

from torch.fx import Node

from aotpack.builder.graph import Graph, width_of


def _patch_conv(graph: Graph, node: Node, x: Node, weight: Node, bias: Node | None) -> Node:
    return graph.add_op("linear", width_of(node), x=x, weight=weight, bias=bias)


def _gated_activation(graph: Graph, node: Node, x: Node, kind: str) -> Node:
    width = width_of(node)
    gate = graph.add_op("activation", width, x=graph.add_columns(x, 0, width), kind=kind)
    return graph.add_op("mul", width, x=gate, other=graph.add_columns(x, width, 2 * width))


DECOMPOSITIONS: dict[str, Callable[..., Node]] = {
    "patch_conv": _patch_conv,
    "gated_activation": _gated_activation,
}
