"""Finds rotary embeddings among plain arithmetic, however the model spells them.

Each column is followed as a sum of terms. Columns x*cos - y*sin and y*cos + x*sin are a rotated
pair, wherever they lie in a head. Pairs that do not lie as `apply_rotary_emb` wants are moved there
and back, and passes/columns.py then takes most of those moves away.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from aotpack.builder.graph import Graph, arguments_of, op_name, width_of
from aotpack.builder.ops import ATTENTIONS
from aotpack.builder.passes.columns import MOVES, Column, gathered, take

_ONE = -1  # the number of a factor that is not there
_SIGN, _VALUE, _ANGLE = range(3)
_NO_TERM = torch.tensor([0, _ONE, _ONE])[None, :, None]

# [terms, 3, columns]. A term is a sign, times a column of a value, times one of a rotary table.
Terms = Tensor


class _Head(NamedTuple):
    order: list[int]  # its columns: each pair's first, each pair's second, and then the others
    table: Node


def recognize_rotations(graph: Graph) -> None:
    algebra = _Algebra(graph)
    # From the end, so that a head that is rotated in part is taken whole.
    for node in reversed(graph.calls()):
        terms = algebra.followed.get(node)
        if not node.users:
            graph.erase_node(node)
        elif terms is not None and len(terms) == 2:
            with graph.inserting_before(node):
                if rotated := _rotation(graph, node, terms, algebra):
                    node.replace_all_uses_with(rotated)
                    graph.erase_node(node)


class _Algebra:
    """Numbers the columns of what it cannot follow, and has the terms of what it can."""

    def __init__(self, graph: Graph) -> None:
        self.followed: dict[Node, Terms] = {}
        self._starts: dict[Node, int] = {}
        self._columns: list[Column] = []
        for node in graph.calls() if graph.calls("rotary_table") else ():
            if (terms := self._follow(node)) is not None:
                self.followed[node] = terms

    def column(self, number: int) -> Column:
        return self._columns[number]

    def _terms(self, node: Node) -> Terms:
        if node in self.followed:
            return self.followed[node]
        width = width_of(node)
        if node not in self._starts:
            self._starts[node] = len(self._columns)
            self._columns += ((node, column) for column in range(width))
        terms = torch.tensor([1, _ONE, _ONE])[None, :, None].repeat(1, 1, width)
        factor = _ANGLE if op_name(node) == "rotary_table" else _VALUE
        terms[0, factor] = self._starts[node] + torch.arange(width)
        return terms

    def _follow(self, node: Node) -> Terms | None:
        given: Any = node.kwargs
        name = given["function"] if op_name(node) == "pointwise" else op_name(node)
        nodes = [x for x in given.values() if isinstance(x, Node)]
        if name not in (*MOVES, "neg", "mul", "add", "sub") or any(
            x.op == "get_attr" for x in nodes
        ):
            return None
        if name == "mul" and not any(map(self._is_angles, nodes)):
            return None
        if name in ("add", "sub") and not all(x in self.followed for x in nodes):
            return None
        x, *others = (self._terms(each) for each in nodes)
        match name:
            case "columns":
                return x[..., given["start"] : given["end"]]
            case "take_columns":
                return x[..., list(given["sources"])]
            case "join_columns":
                count = max(len(x), len(others[0]))
                return torch.cat([_padded(each, count) for each in (x, *others)], dim=2)
            case "neg":
                return _negated(x)
        y = others[0]
        if len(x) > 1 or x.shape != y.shape:
            return None
        if name == "mul":
            if (x[0, 1:].minimum(y[0, 1:]) != _ONE).any():  # two values, or two angles
                return None
            return torch.cat([x[:, :1] * y[:, :1], x[:, 1:].maximum(y[:, 1:])], dim=1)
        total = torch.cat([x, _negated(y) if name == "sub" else y])
        return total if (total[:, 1:] != _ONE).all() else None

    def _is_angles(self, node: Node) -> bool:
        terms = self.followed.get(node)
        is_table = op_name(node) == "rotary_table"
        return is_table or (terms is not None and bool((terms[:, _VALUE] == _ONE).all()))


def _negated(terms: Terms) -> Terms:
    return terms * torch.tensor([-1, 1, 1])[:, None]


def _padded(terms: Terms, count: int) -> Terms:
    return torch.cat([terms, _NO_TERM.expand(count - len(terms), -1, terms.shape[2])])


def _rotation(graph: Graph, node: Node, terms: Terms, algebra: _Algebra) -> Node | None:
    """Guesses an order from the first head, and holds every head to it.

    For a head of [a, b, c, d] and a table of [cos 0, cos 1, sin 0, sin 1], neighbours rotate as

        cosine terms    +a cos 0    +b cos 0    +c cos 1    +d cos 1
        sine terms      -b sin 0    +a sin 0    -d sin 1    +c sin 1

    Those with a minus come first, by angle, and so the order is [a, c, b, d].
    """
    # A table has its cosines first, and so they have the lower numbers.
    is_swapped = (terms[1, _SIGN] != 0) & (terms[1, _ANGLE] < terms[0, _ANGLE])
    cosine, sine = torch.where(is_swapped, terms.flip(0), terms)
    head_dim = _head_dim(node, torch.stack([cosine[_ANGLE], sine[_SIGN]]))
    head = _head(cosine[:, :head_dim], sine[:, :head_dim], algebra)
    if not head:
        return None
    order = torch.arange(0, width_of(node), head_dim)[:, None] + torch.tensor(head.order)
    cosine, sine, pairs = cosine[:, order], sine[:, order], width_of(head.table) // 2
    values, first_angle = cosine[_VALUE], int(cosine[_ANGLE, 0, 0])
    expected = torch.full((2, 3, *order.shape), _ONE)
    expected[0, _SIGN], expected[0, _VALUE], expected[1, _SIGN] = 1, values, 0
    of_cosine, of_sine = expected[..., : 2 * pairs]
    of_cosine[_ANGLE] = first_angle + torch.arange(pairs).repeat(2)
    of_sine[_SIGN] = torch.tensor([-1, 1]).repeat_interleave(pairs)
    of_sine[_VALUE] = values[:, : 2 * pairs].roll(pairs, dims=1)
    of_sine[_ANGLE] = of_cosine[_ANGLE] + pairs
    if (values == _ONE).any() or not expected.equal(torch.stack([cosine, sine])):
        return None
    x = gathered(graph, [algebra.column(number) for number in values.flatten().tolist()])
    rotated = graph.add_op(
        "apply_rotary_emb", width_of(x), x=x, table=head.table, head_dim=head_dim
    )
    return take(graph, rotated, order.flatten().argsort().tolist())


def _head_dim(node: Node, pattern: Tensor) -> int:
    """Attention's, or else the shortest run in which the columns' angles repeat."""
    for user in node.users:
        if op_name(user) in ATTENTIONS:
            return int(arguments_of(user)["head_dim"])
    width = width_of(node)
    runs = (run for run in range(2, width + 1) if width % run == 0)
    return next((run for run in runs if pattern.equal(pattern.roll(run, dims=1))), width)


def _head(cosine: Tensor, sine: Tensor, algebra: _Algebra) -> _Head | None:
    """None unless it has a pair for each of a table's angles, starting with the first."""
    by_angle = cosine[_ANGLE].argsort(stable=True)
    firsts, seconds, others = (by_angle[sine[_SIGN, by_angle] == sign] for sign in (-1, 1, 0))
    if not len(firsts):
        return None
    table, start = algebra.column(int(cosine[_ANGLE, firsts[0]]))
    is_whole = start == 0 and len(firsts) == len(seconds) == width_of(table) // 2
    return _Head(torch.cat([firsts, seconds, others]).tolist(), table) if is_whole else None
