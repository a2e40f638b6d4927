"""The primitives in OpenVINO's ops. The emitter marks them to stay in float32."""

from collections.abc import Callable, Sequence

import numpy as np
import openvino.opset13 as ops
from torch.fx import Node

from aotpack.builder.graph import weight_of, width_of
from aotpack.targets.xpu.build.emitter import Emitter, Output, as_rows, floats, precise


def _divide(x: Output, y: Output) -> Output:
    """OpenVINO may multiply by a reciprocal, and then 47 / 47 would floor to 0."""
    quotient = ops.divide(x, y)
    whole = ops.round(quotient, "half_to_even")
    return ops.select(ops.equal(ops.multiply(whole, y), x), whole, quotient)


_FUNCTIONS: dict[str, Callable[..., Output]] = {
    "neg": ops.negative,
    "abs": ops.abs,
    "floor": ops.floor,
    "sqrt": ops.sqrt,
    "exp": ops.exp,
    "log": ops.log,
    "sin": ops.sin,
    "cos": ops.cos,
    "tanh": ops.tanh,
    "erf": ops.erf,
    "add": ops.add,
    "sub": ops.subtract,
    "mul": ops.multiply,
    "div": _divide,
    "pow": ops.power,
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "less": lambda x, y: ops.convert(ops.less(x, y), "f32"),
    "less_equal": lambda x, y: ops.convert(ops.less_equal(x, y), "f32"),
    "equal": lambda x, y: ops.convert(ops.equal(x, y), "f32"),
    "where": lambda x, y, z: ops.select(ops.equal(x, floats(0)), z, y),
}
_REDUCTIONS: dict[str, Callable[..., Output]] = {"sum": ops.reduce_sum, "max": ops.reduce_max}


def nearest_places(indices: Output, count: int) -> Output:
    """Floats as integers below `count`. The second clamp is for what a NaN becomes."""
    whole = precise(ops.convert(precise(ops.clamp(indices, 0, count - 1)), "i32"))
    return ops.minimum(ops.maximum(whole, np.int32(0)), np.int32(count - 1))


def _pointwise(g: Emitter, node: Node, function: str, **operands: Node | None) -> Output:
    given = filter(None, map(operands.get, "xyz"))
    return _FUNCTIONS[function](*map(g.value, given))


def _take_columns(g: Emitter, node: Node, x: Node, sources: Sequence[int]) -> Output:
    return ops.gather(g.value(x), np.array(sources, np.int32), 1)


def _top_k(g: Emitter, node: Node, x: Node, run: int, count: int) -> Output:
    # OpenVINO promises no order for NaN, and its kernels may start from the lowest finite number.
    runs, lowest = g.runs(x, run), floats(np.finfo(np.float32).min)
    ordered = ops.select(ops.greater(runs, lowest), runs, lowest)
    places = ops.topk(ordered, count, 2, "max", "value", stable=True).output(1)
    return as_rows(ops.convert(places, "f32"), node)


def _gather_runs(g: Emitter, node: Node, x: Node, indices: Node, run: int) -> Output:
    if x.op == "get_attr":
        places = nearest_places(g.value(indices), weight_of(x).shape[0] // run)
        return as_rows(ops.gather(ops.reshape(g.value(x), [-1, run], False), places, 0), node)
    places = nearest_places(g.value(indices), width_of(x) // run)
    return as_rows(ops.gather(g.runs(x, run), places, 1, batch_dims=1), node)


PRIMITIVES: dict[str, Callable[..., Output]] = {
    "pointwise": _pointwise,
    "to_float": lambda g, node, x: ops.convert(g.value(x), "f32"),
    "reduce_runs": lambda g, node, x, run, kind: _REDUCTIONS[kind](g.runs(x, run), [2]),
    "take_columns": _take_columns,
    "join_columns": lambda g, node, x, other: ops.concat([g.value(x), g.value(other)], 1),
    "top_k": _top_k,
    "gather_runs": _gather_runs,
}
