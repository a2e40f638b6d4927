"""Rules for arithmetic, comparisons and activations."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.fx import Node

from aotpack.builder import ops
from aotpack.builder.capture.layout import (
    Layout,
    Result,
    arranged_like,
    as_floats,
    as_row,
    narrowed,
)
from aotpack.builder.capture.rules.moves import CASTS
from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import Graph, op_name, width_of
from aotpack.builder.passes.columns import MOVES, take
from aotpack.builder.weights import Weight

aten = torch.ops.aten

Operand = Layout | Weight | float

_LARGEST_WHOLE_FACTOR = 16  # float32 counts to 2**24, and a token id or a position to about 2**20


def apply(graph: Graph, function: str, *operands: Operand) -> Layout:
    """One of `ops.FUNCTIONS`, on operands that broadcast as in torch."""
    given = [_as_tensor(graph, operand) for operand in operands]
    shape = torch.broadcast_shapes(*(operand.shape for operand in given))
    # The result lies as the operand that has most of its elements does, so that this need not move.
    widest = max((x for x in given if isinstance(x, Layout)), key=_distinct_elements)
    model = narrowed(graph, widest.viewed(widest.indices.expand(shape)))
    width = width_of(model.node)

    def placed(x: Layout | Weight) -> Any:
        if isinstance(x, Weight):
            return x.reshaped((1,)) if torch.Size(x.shape).numel() == 1 else as_row(x, model)
        node = model.node if x is widest else arranged_like(graph, x, model)
        return _unbroadcast(graph, node)

    arguments = [placed(operand) for operand in given]
    nodes = [x for x in arguments if isinstance(x, Node)]
    if function in ("add", "mul") and _are_activations(nodes):
        x, other = sorted(arguments, key=lambda operand: isinstance(operand, Weight))
        other = as_row(other, Layout.plain(x, 1, width)) if isinstance(other, Weight) else other
        named = {"x": _broadcast(graph, x, width), "other": _broadcast(graph, other, width)}
        return model.over(graph.add_op(function, width, **named))
    named = dict.fromkeys("xyz") | dict(zip("xyz", arguments, strict=False))
    widths = (x.shape[0] if isinstance(x, Weight) else width_of(x) for x in arguments)
    node = graph.add_op("pointwise", max(widths), function=function, **named)
    return model.over(_broadcast(graph, node, width))


def scalar(value: float) -> Weight:
    return _scalar_named(repr(value))


@cache  # so that a package stores each once
def _scalar_named(name: str) -> Weight:
    return Weight.of(name, torch.tensor([float(name)]))


def _as_tensor(graph: Graph, operand: Operand) -> Layout | Weight:
    if isinstance(operand, Layout):
        return as_floats(graph, operand)
    return operand if isinstance(operand, Weight) else scalar(float(operand))


def _distinct_elements(x: Layout) -> int:
    return min(x.indices.numel(), x.rows * width_of(x.node))


def _unbroadcast(graph: Graph, node: Any) -> Any:
    if op_name(node) == "take_columns" and len(set(node.kwargs["sources"])) == 1:
        return take(graph, node, [0])
    return node


def _broadcast(graph: Graph, x: Any, width: int) -> Any:
    return take(graph, x, [0] * width) if isinstance(x, Node) and width_of(x) == 1 else x


def _are_activations(nodes: list[Node]) -> bool:
    """Whether to use `add` and `mul`, which even a target with no primitives has, and which the
    others fuse into their neighbours. Work among primitives, or a broadcast of one, stays theirs.
    """
    primitives = [node for node in nodes if _is_primitive(node)]
    is_mixed_alike = len(primitives) < len(nodes) and len(set(map(width_of, nodes))) == 1
    return not primitives or is_mixed_alike


def _is_primitive(node: Node) -> bool:
    if op_name(node) in MOVES:
        return any(map(_is_primitive, node.all_input_nodes))
    return op_name(node) in ops.PRIMITIVES and op_name(node) not in ("select_rows", "regroup")


def _function(name: str, graph: Graph, _: Result, *operands: Operand, alpha: float = 1) -> Any:
    if alpha != 1:
        return NotImplemented
    return apply(graph, name, *operands)


def _add(graph: Graph, result: Result, x: Operand, other: Operand, alpha: float = 1) -> Any:
    name = "maximum" if result.dtype == torch.bool else "add"
    return _function(name, graph, result, x, other, alpha=alpha)


def _multiply(graph: Graph, result: Result, x: Operand, other: Operand) -> Layout:
    is_small = isinstance(other, int) and abs(other) <= _LARGEST_WHOLE_FACTOR
    if result.dtype in (torch.int32, torch.int64) and not is_small:
        raise UnsupportedModelError("it multiplies whole numbers, which float32 may not hold")
    return apply(graph, "mul", x, other)


def _divide(graph: Graph, _: Result, x: Operand, y: Operand, rounding_mode: Any = None) -> Any:
    if rounding_mode:
        return NotImplemented
    return (
        apply(graph, "div", x, y)
        if not isinstance(y, int | float) or not y
        else apply(graph, "mul", x, 1 / y)
    )


def _power(graph: Graph, _: Result, x: Operand, exponent: Operand) -> Layout:
    match exponent:
        case 1 if isinstance(x, Layout):
            return x
        case 2:
            return apply(graph, "mul", x, x)
        case 3:
            return apply(graph, "mul", apply(graph, "mul", x, x), x)
        case 0.5:
            return apply(graph, "sqrt", x)
        case -0.5:
            return apply(graph, "div", 1, apply(graph, "sqrt", x))
    return apply(graph, "pow", x, exponent)


def _reversed(name: str, graph: Graph, _: Result, x: Operand, y: Operand) -> Layout:
    return apply(graph, name, y, x)


def cast(graph: Graph, result: Result, x: Layout, *_: Any, **__: Any) -> Layout:
    if result.dtype in (torch.float32, torch.float64):
        return x
    if result.dtype == torch.bool:
        return apply(graph, "equal", apply(graph, "equal", x, 0), 0)
    if result.dtype not in (torch.int32, torch.int64):
        raise UnsupportedModelError(f"it rounds its activations to {result.dtype}")
    whole = apply(graph, "floor", apply(graph, "abs", x))
    return apply(graph, "where", apply(graph, "less", x, 0), apply(graph, "neg", whole), whole)


def _filled(graph: Graph, result: Result, like: Any, value: Any, *_: Any, **__: Any) -> Any:
    """`value`, in the shape of `like`."""
    if not isinstance(value, Layout):
        value = for_each_row(graph, value, like)
    return cast(graph, result, value.viewed(value.indices.expand(result.shape)))


def for_each_row(graph: Graph, constant: Weight | float, like: Layout) -> Layout:
    """An op has as many rows as an operand, so this is a choice that never takes that operand."""
    one_column = take(graph, as_floats(graph, like).node, [0])
    return apply(graph, "where", True, constant, Layout(one_column, like.rows, like.row_numbers))


def _filled_with(value: float, graph: Graph, result: Result, like: Layout, **_: Any) -> Any:
    return _filled(graph, result, like, value)


def _logical(name: str, graph: Graph, result: Result, x: Operand, y: Operand = 0) -> Any:
    """Of truth values. On whole numbers these would work on bits."""
    return apply(graph, name, x, y) if result.dtype == torch.bool else NotImplemented


def _activation(kind: str, graph: Graph, _: Result, x: Layout) -> Layout:
    x = narrowed(graph, as_floats(graph, x))
    return x.over(graph.add_op("activation", width_of(x.node), x=x.node, kind=kind))


def _gelu(graph: Graph, result: Result, x: Layout, approximate: str = "none") -> Layout:
    return _activation("gelu_tanh" if approximate == "tanh" else "gelu", graph, result, x)


_SAME_NAME = ("neg", "abs", "floor", "sqrt", "exp", "log", "sin", "cos", "erf", "sub")
_OTHER_NAME: dict[Any, str] = {
    aten.lt: "less",
    aten.le: "less_equal",
    aten.eq: "equal",
    aten.maximum: "maximum",
    aten.minimum: "minimum",
    aten.max.other: "maximum",
    aten.min.other: "minimum",
    aten.where: "where",
}
RULES: dict[Any, Callable[..., Any]] = {
    **{getattr(aten, name): partial(_function, name) for name in _SAME_NAME},
    **{op: partial(_function, name) for op, name in _OTHER_NAME.items()},
    **{getattr(aten, k): partial(_activation, k) for k in ("silu", "relu", "sigmoid", "tanh")},
    **dict.fromkeys(CASTS, cast),
    **dict.fromkeys((aten.full_like, aten.fill, aten.copy), _filled),
    **dict.fromkeys((aten.zeros_like, aten.empty_like, aten.zero), partial(_filled_with, 0)),
    **dict.fromkeys((aten.bitwise_and, aten.__and__), partial(_logical, "minimum")),
    **dict.fromkeys((aten.bitwise_or, aten.__or__), partial(_logical, "maximum")),
    aten.bitwise_not: partial(_logical, "equal"),
    aten.ones_like: partial(_filled_with, 1),
    aten.expand_as: lambda graph, result, x, like: _filled(graph, result, like, x),
    aten.add: _add,
    aten.mul: _multiply,
    aten.div: _divide,
    aten.pow: _power,
    aten.square: partial(_power, exponent=2),
    aten.rsqrt: partial(_power, exponent=-0.5),
    aten.gt: partial(_reversed, "less"),
    aten.ge: partial(_reversed, "less_equal"),
    aten.gelu: _gelu,
}
