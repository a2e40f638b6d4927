"""Moves small ops into their neighbours, where the values are still in cache."""

from typing import Any

from torch.fx import Node

from aotpack.builder.graph import Graph, arguments_of, op_name, width_of
from aotpack.builder.ops import ATTENTIONS, NORMS
from aotpack.builder.passes.patterns import Call, Var, rule

_LINEAR = "linear_with_epilogue"


def _single_use(**arguments: Any) -> Call:
    return Call(_LINEAR, name="linear", single_use=True, **arguments)


def _updated(graph: Graph, node: Node, linear: Node, **changes: Any) -> Node:
    return graph.add_op(_LINEAR, width_of(node), **arguments_of(linear) | changes)


@rule(Call("linear"))
def _empty_epilogue(graph: Graph, node: Node) -> Node:
    return _updated(graph, node, node, activation=None, gated=False, residual=None)


@rule(Call("activation", "gated_activation", x=_single_use(activation=None), kind=Var("kind")))
def _activation(graph: Graph, node: Node, linear: Node, kind: str) -> Node:
    return _updated(graph, node, linear, activation=kind, gated=op_name(node) != "activation")


@rule(Call("add", x=Var("residual"), other=_single_use(residual=None)))
def _residual(graph: Graph, node: Node, linear: Node, residual: Node) -> Node | None:
    return None if residual is linear else _updated(graph, node, linear, residual=residual)


@rule(Call(_LINEAR, x=Call(*NORMS, name="norm")))
def _norm(graph: Graph, node: Node, norm: Node) -> Node | None:
    """A norm runs within its first reader, in the pass that quantizes that layer's input."""
    if node is not min(norm.users) or node.kwargs["residual"] is norm:
        return None
    settings = arguments_of(norm)
    arguments = arguments_of(node) | {"x": settings.pop("x"), "norm": settings}
    fused = graph.add_op("linear_with_norm", width_of(node), **arguments)
    product, normed = graph.add_results(fused, width_of(node), width_of(norm))
    norm.replace_all_uses_with(normed)
    return product


def _rotated(name: str) -> Call:
    return Call("apply_rotary_emb", x=Var(name), table=Var("table"), head_dim=Var("head_dim"))


@rule(Call(*ATTENTIONS, q=_rotated("q"), k=_rotated("k"), head_dim=Var("head_dim")))
def _rotary(graph: Graph, node: Node, q: Node, k: Node, table: Node, head_dim: int) -> Node:
    arguments = arguments_of(node) | {"q": q, "k": k, "rotary_table": table}
    return graph.add_op(f"{op_name(node)}_with_rotary", width_of(node), **arguments)


# In the order of the epilogue: the activation comes before the residual.
FUSIONS = (_empty_epilogue, _activation, _residual, _norm, _rotary)
