"""Moves what follows a linear layer into it, where the products are still in cache."""

from collections.abc import Set

from torch import fx

from aotpack.builder.graph import Graph, arguments_of, op_name


def fuse_into_linears(graph: Graph, fusible: Set[str]) -> None:
    """A `linear` may gain the arguments `activation`, `gated` and `residual`."""
    if "linear" not in fusible:
        return
    for node in graph.calls("activation", "gated_activation"):
        x = arguments_of(node)["x"]
        if op_name(node) in fusible and _can_extend(x, unless=("activation", "residual")):
            gated = op_name(node) == "gated_activation"
            _absorb(graph, x, node, activation=node.kwargs["kind"], gated=gated)
    for node in graph.calls("add"):
        operands = list(arguments_of(node).values())
        for x, residual in (operands[::-1], operands):
            if "add" in fusible and x is not residual and _can_extend(x, unless=("residual",)):
                _absorb(graph, x, node, residual=residual)
                break


def _can_extend(node: fx.Node, unless: tuple[str, ...]) -> bool:
    return op_name(node) == "linear" and len(node.users) == 1 and not set(unless) & set(node.kwargs)


def _absorb(graph: Graph, linear: fx.Node, user: fx.Node, **arguments: fx.node.Argument) -> None:
    user.prepend(linear)  # the residual may be computed in between
    linear.kwargs = {**linear.kwargs, **arguments}
    linear.meta["value"] = user.meta["value"]
    user.replace_all_uses_with(linear)
    graph.erase_node(user)
