"""Moves columns in as few ops as it takes, and in none where a layer's weights can move instead."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from aotpack.builder.graph import Graph, arguments_of, op_name, value_of, weight_of, width_of
from aotpack.builder.ops import ATTENTIONS
from aotpack.builder.weights import Matrix

MOVES = ("columns", "take_columns", "join_columns")

Column = tuple[Node, int]


def origins(node: Node) -> list[Column]:
    """Where each of the node's columns was computed."""
    given: Any = node.kwargs
    match op_name(node):
        case "columns":
            return origins(given["x"])[given["start"] : given["end"]]
        case "take_columns":
            return list(map(origins(given["x"]).__getitem__, given["sources"]))
        case "join_columns":
            return origins(given["x"]) + origins(given["other"])
    return [(node, column) for column in range(width_of(node))]


def take(graph: Graph, x: Node, sources: Sequence[int]) -> Node:
    if list(sources) == list(range(width_of(x))):
        return x
    return gathered(graph, list(map(origins(x).__getitem__, sources)))


def join(graph: Graph, parts: Sequence[Node]) -> Node:
    whole, *others = parts
    for part in others:
        whole = graph.add_op("join_columns", width_of(whole) + width_of(part), x=whole, other=part)
    return whole


def gathered(graph: Graph, wanted: Sequence[Column]) -> Node:
    """A node of these columns."""
    used: dict[Node, list[int]] = {}
    for node, column in wanted:
        used.setdefault(node, []).append(column)
    if len(used) == 1:
        ((whole, sources),) = used.items()
    else:
        parts = [graph.add_columns(x, min(each), max(each) + 1) for x, each in used.items()]
        whole = join(graph, parts)
        places = {origin: place for place, origin in enumerate(origins(whole))}
        sources = [places[origin] for origin in wanted]
    if sources == list(range(sources[0], sources[0] + len(sources))):
        return graph.add_columns(whole, sources[0], sources[-1] + 1)
    if value_of(whole).dtype == "int32":
        whole = graph.add_op("to_float", width_of(whole), x=whole)
    return graph.add_op("take_columns", len(sources), x=whole, sources=sources)


def unshuffle_heads(graph: Graph) -> None:
    """A score is the same in any order of a head's columns, if queries and keys share it."""
    for node in graph.calls(*ATTENTIONS):
        given = arguments_of(node)
        orders = [_order_in_heads(given[name], given["head_dim"]) for name in "qk"]
        if orders[0] and orders[0] == orders[1]:
            node.kwargs = given | {name: given[name].kwargs["x"] for name in "qk"}


def _order_in_heads(node: Any, head_dim: int) -> list[int] | None:
    if op_name(node) != "take_columns" or width_of(node) != width_of(node.kwargs["x"]):
        return None
    sources = list(node.kwargs["sources"])
    order = sources[:head_dim]
    each_alike = [start + i for start in range(0, len(sources), head_dim) for i in order]
    return order if sorted(order) == list(range(head_dim)) and sources == each_alike else None


def shuffle_weights(graph: Graph) -> None:
    """A shuffle of a layer's outputs costs nothing as one of its weight's rows."""
    for linear in graph.calls("linear"):
        users = list(linear.users)
        kinds = set(map(op_name, users))
        if "take_columns" not in kinds or not kinds <= {"take_columns", "columns"}:
            continue
        outputs = {user: [column for _, column in origins(user)] for user in users}
        everything = [column for each in outputs.values() for column in each]
        if len(set(everything)) < len(everything):  # those rows would be multiplied twice
            continue
        x, weight, bias = (arguments_of(linear)[name] for name in ("x", "weight", "bias"))
        (part,) = weight_of(weight).parts
        for user, rows in outputs.items():
            picked = {
                "weight": Matrix((part.pick_rows(rows),)),
                "bias": bias and weight_of(bias).pick_rows(rows),
            }
            with graph.inserting_before(user):
                user.replace_all_uses_with(graph.add_op("linear", len(rows), x=x, **picked))
