"""Rules for our own ops, which the substitutes call, and for torch's that stand for them."""

from collections.abc import Callable
from typing import Any

import torch

from aotpack.builder import ops
from aotpack.builder.capture.layout import Layout, Result, as_floats, as_matrix, in_runs, narrowed
from aotpack.builder.graph import Graph, value_of, width_of
from aotpack.builder.weights import Matrix, Weight

aten = torch.ops.aten


def find_rule(op: Any, operands: Any) -> Callable[..., Any] | None:
    if getattr(op, "namespace", None) == ops.NAMESPACE:
        arguments = ops.by_keyword(op, *operands)
        return lambda graph, result, *_, **__: _call(op._opname, graph, result, **arguments)
    for name in (name for name, declared in ops.OPS.items() if declared.captures is op):
        x, *options = ops.by_keyword(op, *operands).values()
        if options == [option.default_value for option in op._schema.arguments[1:]]:
            return lambda graph, result, *_, **__: _call(name, graph, result, x=x)
    return None


def _call(name: str, graph: Graph, result: Result, /, **arguments: Any) -> Layout:
    """An op with a span and no other operand takes any layout. The rest take matrices."""
    op = ops.OPS[name]
    layouts = {key: x for key, x in arguments.items() if isinstance(x, Layout)}
    if name == "regroup":  # the only op whose rows are not those of an operand
        return as_matrix(graph, layouts["x"].viewed(layouts["x"].indices.reshape(result.shape)))
    if op.span and list(layouts) == ["x"]:
        x = (narrowed if op.span == 1 else in_runs)(graph, as_floats(graph, layouts["x"]))
        return x.over(graph.add_op(name, width_of(x.node), **arguments | {"x": x.node}))
    for key, x in layouts.items():
        arguments[key] = (x if value_of(x.node).width is None else as_matrix(graph, x)).node
    for key in op.matrices:
        arguments[key] = Matrix.of(arguments[key])
    node = graph.add_op(name, result.shape[-1], **arguments)
    indices = torch.arange(torch.Size(result.shape).numel()).view(result.shape)
    return Layout(node, indices.numel() // width_of(node), indices)


def _norm(
    name: str, graph: Graph, result: Result, x: Layout, axes: list[int], weight: Any, **rest: Any
) -> Any:
    if len(axes) != 1 or any(isinstance(each, Layout) for each in (weight, rest.get("bias"))):
        return NotImplemented
    weight = weight or Weight.of(f"ones[{axes[0]}]", torch.ones(axes))
    return _call(name, graph, result, x=x, weight=weight, **rest)


def _layer_norm(
    graph: Graph,
    result: Result,
    x: Layout,
    axes: list[int],
    weight: Any = None,
    bias: Any = None,
    epsilon: float = 1e-5,
    *_: Any,
) -> Any:
    return _norm("layer_norm", graph, result, x, axes, weight, bias=bias, epsilon=epsilon)


def _rms_norm(
    graph: Graph, result: Result, x: Layout, axes: list[int], weight: Any = None, eps: Any = None
) -> Any:
    epsilon = torch.finfo(torch.float32).eps if eps is None else eps
    return _norm("rms_norm", graph, result, x, axes, weight, epsilon=epsilon)


RULES: dict[Any, Callable[..., Any]] = {aten.layer_norm: _layer_norm, aten.rms_norm: _rms_norm}
