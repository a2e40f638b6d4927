"""The primitives in ONNX. Each op here has a CUDA kernel for the types that it gets."""

from collections.abc import Callable, Sequence

import torch
from torch.fx import Node

from aotpack.builder.graph import arguments_of, op_name, weight_of, width_of
from aotpack.targets.cuda.build.emitter import Emitter, Value

_FUNCTIONS = {
    "neg": "Neg",
    "abs": "Abs",
    "floor": "Floor",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "sin": "Sin",
    "cos": "Cos",
    "tanh": "Tanh",
    "erf": "Erf",
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "pow": "Pow",
    "maximum": "Max",
    "minimum": "Min",
}
_COMPARISONS = {"less": "Less", "less_equal": "LessOrEqual", "equal": "Equal"}


def nearest_places(g: Emitter, indices: Node, count: int) -> Value:
    """Floats as integers below `count`."""
    places = g.value(indices, torch.float32)
    if op_name(indices) != "top_k" or arguments_of(indices)["run"] > count:
        places = g.op("Min", _at_least(g, places, 0), g.constant(count - 1, torch.float32))
    return g.cast(places, torch.int32)


def largest(g: Emitter, x: Value, count: int) -> list[Value]:
    """Each row's largest values in order, and where they are."""
    return g.op_with_outputs("TopK", [x, g.constant([count])], [x.dtype, torch.int64])


def _at_least(g: Emitter, x: Value, lowest: float) -> Value:
    """Unlike Max, this replaces a NaN too."""
    floor = g.constant(lowest, x.dtype)
    return g.op("Where", g.op("Greater", x, floor, dtype=torch.bool), x, floor, dtype=x.dtype)


def _pointwise(g: Emitter, node: Node, function: str, **operands: Node | None) -> Value:
    x, *others = (g.value(each, torch.float32) for each in map(operands.get, "xyz") if each)
    if function == "where":
        is_false = g.op("Equal", x, g.constant(0, x.dtype), dtype=torch.bool)
        return g.op("Where", is_false, *reversed(others), dtype=x.dtype)
    if function in _COMPARISONS:
        return g.cast(g.op(_COMPARISONS[function], x, *others, dtype=torch.bool), x.dtype)
    return g.op(_FUNCTIONS[function], x, *others)


def _reduce_runs(g: Emitter, node: Node, x: Node, run: int, kind: str) -> Value:
    runs = g.reshape(g.value(x, torch.float32), -1, run)
    # ReduceMax would need cuDNN.
    reduced = largest(g, runs, 1)[0] if kind == "max" else g.op("ReduceSum", runs, g.constant([1]))
    return g.reshape(reduced, -1, width_of(node))


def _take_columns(g: Emitter, node: Node, x: Node, sources: Sequence[int]) -> Value:
    return g.op("Gather", *g.operands(node, x), g.constant(sources, torch.int32), axis=1)


def _top_k(g: Emitter, node: Node, x: Node, run: int, count: int) -> Value:
    # The kernel pads a run with the lowest finite number, and would rank that above -inf.
    ordered = _at_least(g, g.value(x, torch.float32), torch.finfo(torch.float32).min)
    _, places = largest(g, g.reshape(ordered, -1, run), count)
    return g.reshape(g.cast(places, torch.float32), -1, width_of(node))


def _gather_runs(g: Emitter, node: Node, x: Node, indices: Node, run: int) -> Value:
    values, is_table = g.value(x, torch.float32), x.op == "get_attr"
    width = weight_of(x).shape[0] if is_table else width_of(x)
    places = nearest_places(g, indices, width // run)
    if is_table:
        return g.reshape(g.op("Gather", g.reshape(values, -1, run), places), 0, -1)
    if run == 1:
        return g.op("GatherElements", values, places, axis=1)
    places = g.op("Tile", g.reshape(places, 0, -1, 1), g.constant([1, 1, run]))
    return g.reshape(g.op("GatherElements", g.reshape(values, 0, -1, run), places, axis=1), 0, -1)


PRIMITIVES: dict[str, Callable[..., Value]] = {
    "pointwise": _pointwise,
    "to_float": lambda g, node, x: g.cast(g.value(x, torch.float32), torch.float32),
    "reduce_runs": _reduce_runs,
    "take_columns": _take_columns,
    "join_columns": lambda g, node, x, other: g.op("Concat", *g.operands(node, x, other), axis=1),
    "top_k": _top_k,
    "gather_runs": _gather_runs,
}
