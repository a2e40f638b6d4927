"""Rewrites a graph by rules, each of which is a pattern and a function that builds its replacement.

    @rule(Call("add", x=Call("mul", x=Var("x"), other=Var("x")), other=Var("y")))
    def square_and_add(graph, node, x, y):
        return graph.add_op("square_add", width_of(node), x=x, other=y)

The function gets the graph, the node that matched and what the pattern binds. It returns the node
that takes the matched one's place, or None to leave it.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx

from aotpack.builder.graph import Graph, op_name, op_of

Bindings = dict[str, Any]
Replace = Callable[..., fx.Node | None]


class Var(NamedTuple):
    """Matches any argument. A name that comes twice must get the same one."""

    name: str


class Call:
    """Matches a call of any of `ops`, and binds it to `name`. With `single_use`, nothing else may
    read it. An argument's pattern is a `Call`, a `Var` or a value to equal."""

    def __init__(self, *ops: str, name: str = "", single_use: bool = False, **arguments: Any):
        self.ops, self.name, self.single_use, self.arguments = ops, name, single_use, arguments


class Rule(NamedTuple):
    pattern: Call
    replace: Replace


def rule(pattern: Call) -> Callable[[Replace], Rule]:
    return lambda replace: Rule(pattern, replace)


def rewrite(graph: Graph, rules: Sequence[Rule], keep: Container[str] = ()) -> None:
    """Each rule in turn goes over the graph once, in order. Ops in `keep` match no `Call`."""
    for pattern, replace in rules:
        for node in graph.calls(*pattern.ops):
            for bindings in _matches(pattern, node, {}, keep) if node.users else ():
                with graph.inserting_before(node):
                    replacement = replace(graph, node, **bindings)
                if replacement:
                    node.replace_all_uses_with(replacement)
                    _erase_unused(graph, node)  # at once, so that later matches count users rightly
                    break


def _matches(pattern: Any, value: Any, bound: Bindings, keep: Container[str]) -> Iterator[Bindings]:
    if isinstance(pattern, Var):
        if bound.get(pattern.name, value) == value:
            yield bound | {pattern.name: value}
    elif not isinstance(pattern, Call):
        if pattern == value:
            yield bound
    elif (name := op_name(value)) in pattern.ops and name not in keep:
        if pattern.single_use and len(value.users) > 1:
            return
        given = value.kwargs
        swapped = [{"x": given["other"], "other": given["x"]}] if op_of(value).commutative else []
        for arguments in (given, *swapped):
            found = [bound | {pattern.name: value} if pattern.name else bound]
            for key, inner in pattern.arguments.items():
                found = [m for b in found for m in _matches(inner, arguments[key], b, keep)]
            yield from found


def _erase_unused(graph: Graph, node: fx.Node) -> None:
    operands = node.all_input_nodes
    if not node.users and node.op != "placeholder" and not node._erased:
        graph.erase_node(node)
        for operand in operands:
            _erase_unused(graph, operand)
