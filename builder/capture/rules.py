"""How each exported op that computes becomes an op of the graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from aotpack.builder import ops
from aotpack.builder.capture.layout import Layout, as_matrix, as_row, in_runs, narrowed
from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import Graph, value_of, width_of
from aotpack.builder.weights import Matrix, Weight

aten = torch.ops.aten

# A rule takes the graph, the shape of the op's result, and then the op's own arguments.
Rule = Callable[..., Layout]
Shape = tuple[int, ...]
Operand = Layout | Weight | float


def find_rule(op: Any) -> Rule | None:
    if getattr(op, "namespace", None) == ops.NAMESPACE:
        return lambda graph, shape, *args, **kwargs: _custom_op(
            op._opname, graph, shape, **ops.by_keyword(op, args, kwargs)
        )
    name = next((name for name, declared in ops.OPS.items() if declared.captures is op), None)
    return partial(_captured, name, op) if name else _RULES.get(op)


def _captured(name: str, op: Any, graph: Graph, shape: Shape, *args: Any, **kwargs: Any) -> Layout:
    given = ops.by_keyword(op, args, kwargs)
    for option in op._schema.arguments[1:]:
        if given.get(option.name, option.default_value) != option.default_value:
            raise UnsupportedModelError(f"its {name} has a {option.name} of its own")
    return _custom_op(name, graph, shape, x=args[0])


def _custom_op(name: str, graph: Graph, shape: Shape, **arguments: Any) -> Layout:
    """An op with a span and no other operand takes any layout. The rest take matrices."""
    op = ops.OPS[name]
    if op.span and [key for key, x in arguments.items() if isinstance(x, Layout)] == ["x"]:
        x = (narrowed if op.span == 1 else in_runs)(graph, arguments.pop("x"))
        return _in_place_of(graph, x, name, **arguments)
    rows = arguments[op.rows_from].indices.shape[0]
    for key, argument in arguments.items():
        if isinstance(argument, Layout):
            is_open = value_of(argument.node).width is None
            arguments[key] = (argument if is_open else as_matrix(graph, argument)).node
        elif isinstance(argument, Weight) and key in op.matrices:
            arguments[key] = Matrix((argument,))
    return _fresh(graph.add_op(name, shape[-1], **arguments), rows, shape)


def _fresh(node: Any, rows: int, shape: Shape) -> Layout:
    return Layout(node, rows, torch.arange(rows * width_of(node)).view(shape))


def _constant(operand: Any) -> Any:
    if isinstance(operand, Layout):
        raise UnsupportedModelError("it computes a weight from its input")
    return operand


def _linear(graph: Graph, shape: Shape, x: Layout, weight: Weight, bias: Any = None) -> Layout:
    x = as_matrix(graph, x)
    matrix = Matrix((_constant(weight),))
    node = graph.add_op("linear", shape[-1], x=x.node, weight=matrix, bias=_constant(bias))
    return _fresh(node, x.rows, shape)


def _embedding(graph: Graph, shape: Shape, weight: Weight, ids: Layout, *_: Any) -> Layout:
    ids = _indices(graph, ids)
    node = graph.add_op("embedding", shape[-1], ids=ids.node, weight=Matrix((_constant(weight),)))
    return _fresh(node, ids.rows, shape)


def _indices(graph: Graph, ids: Layout) -> Layout:
    if ids.node.op != "placeholder":
        raise UnsupportedModelError("it computes its own indices")
    return as_matrix(graph, ids._replace(indices=ids.indices[..., None]))


def _index(graph: Graph, shape: Shape, x: Layout, indices: list[Layout | None]) -> Layout:
    *whole_axes, chosen = indices
    x = as_matrix(graph, x)
    is_row_axis = x.indices.shape[len(whole_axes) :] == (x.rows, shape[-1])
    if any(whole_axes) or not isinstance(chosen, Layout) or not is_row_axis:
        raise UnsupportedModelError("it indexes something other than tokens")
    chosen = _indices(graph, chosen)
    node = graph.add_op("select_rows", shape[-1], x=x.node, indices=chosen.node)
    return _fresh(node, chosen.rows, shape)


def _in_place_of(graph: Graph, x: Layout, name: str, **arguments: Any) -> Layout:
    """For an op that leaves every element where it was."""
    return x._replace(node=graph.add_op(name, width_of(x.node), x=x.node, **arguments))


def _layer_norm(
    graph: Graph,
    shape: Shape,
    x: Layout,
    axes: list[int],
    weight: Weight | None = None,
    bias: Weight | None = None,
    epsilon: float = 1e-5,
    *_: Any,
) -> Layout:
    if len(axes) != 1:
        raise UnsupportedModelError("it normalizes over several axes")
    weight = _constant(weight) or Weight.of(f"ones[{axes[0]}]", torch.ones(axes))
    bias = _constant(bias)
    return _custom_op("layer_norm", graph, shape, x=x, weight=weight, bias=bias, epsilon=epsilon)


def _activation(graph: Graph, shape: Shape, x: Layout, kind: str) -> Layout:
    return _custom_op("activation", graph, shape, x=x, kind=kind)


def _gelu(graph: Graph, shape: Shape, x: Layout, approximate: str = "none") -> Layout:
    return _activation(graph, shape, x, "gelu_tanh" if approximate == "tanh" else "gelu")


def _binary(name: str, graph: Graph, shape: Shape, left: Operand, right: Operand) -> Layout:
    x, other = (left, right) if isinstance(left, Layout) else (right, left)
    assert isinstance(x, Layout)
    x = narrowed(graph, x._replace(indices=x.indices.expand(shape)))
    if value_of(x.node).dtype != "float32":
        raise UnsupportedModelError("it does arithmetic on token ids or positions")
    if isinstance(other, Layout):
        other = narrowed(graph, other._replace(indices=other.indices.expand(shape)))
        if value_of(other.node) != value_of(x.node) or not other.indices.equal(x.indices):
            raise UnsupportedModelError("it combines tensors that are arranged differently")
        return _in_place_of(graph, x, name, other=other.node)
    if not isinstance(other, Weight):
        other = Weight.of(repr(other), torch.tensor(float(other)))
    return _in_place_of(graph, x, name, other=as_row(other, x))


def _divide(graph: Graph, shape: Shape, x: Layout, divisor: Any) -> Layout:
    if not isinstance(divisor, int | float):
        raise UnsupportedModelError("it divides by a tensor")
    return _binary("mul", graph, shape, x, 1 / divisor)


def _square(graph: Graph, shape: Shape, x: Layout) -> Layout:
    return _binary("mul", graph, shape, x, x)


_RULES: dict[Any, Rule] = {
    aten.linear.default: _linear,
    aten.embedding.default: _embedding,
    aten.index.Tensor: _index,
    aten.layer_norm.default: _layer_norm,
    aten.gelu.default: _gelu,
    aten.silu.default: partial(_activation, kind="silu"),
    aten.relu.default: partial(_activation, kind="relu"),
    aten.sigmoid.default: partial(_activation, kind="sigmoid"),
    aten.tanh.default: partial(_activation, kind="tanh"),
    aten.add.Tensor: partial(_binary, "add"),
    aten.mul.Tensor: partial(_binary, "mul"),
    aten.div.Tensor: _divide,
    aten.square.default: _square,
}
