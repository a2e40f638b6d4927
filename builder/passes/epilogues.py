"""Rules that move an activation and a residual into the linear layer before them."""

from typing import Any

from torch.fx import Node

from aotpack.builder.graph import Graph, arguments_of, op_name, width_of
from aotpack.builder.passes.patterns import Call, Var, rule

LINEAR = "linear_with_epilogue"


def _single_use(**arguments: Any) -> Call:
    return Call(LINEAR, name="linear", single_use=True, **arguments)


def _updated(graph: Graph, node: Node, linear: Node, **changes: Any) -> Node:
    return graph.add_op(LINEAR, width_of(node), **arguments_of(linear) | changes)


@rule(Call("linear"))
def _empty_epilogue(graph: Graph, node: Node) -> Node:
    return _updated(graph, node, node, activation=None, gated=False, residual=None)


@rule(Call("activation", "gated_activation", x=_single_use(activation=None), kind=Var("kind")))
def _activation(graph: Graph, node: Node, linear: Node, kind: str) -> Node:
    return _updated(graph, node, linear, activation=kind, gated=op_name(node) != "activation")


@rule(Call("add", x=Var("residual"), other=_single_use(residual=None)))
def _residual(graph: Graph, node: Node, linear: Node, residual: Node) -> Node | None:
    return None if residual is linear else _updated(graph, node, linear, residual=residual)


# In the order of the epilogue: the activation comes before the residual.
EPILOGUES = (_empty_epilogue, _activation, _residual)
