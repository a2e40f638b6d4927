"""Mixtures of experts, on GroupedMatMul."""

from typing import Any

import numpy as np
import openvino.opset13 as ops
from openvino.opset17 import grouped_matmul
from torch.fx import Node

from aotpack.builder.graph import width_of
from aotpack.targets.xpu.build.activations import ACTIVATIONS, gated
from aotpack.targets.xpu.build.emitter import Emitter, Output, flat, floats, resized
from aotpack.targets.xpu.build.primitives import nearest_places


def routed_experts(
    g: Emitter, node: Node, x: Node, ids: Node, shares: Node, experts: int, **op: Any
) -> Output:
    """Sorts the pairs of row and expert by expert, so that each expert has one run of rows."""
    choices, chosen = width_of(ids), flat(nearest_places(g.value(ids), experts))
    pairs = ops.gather(ops.shape_of(chosen, "i32"), 0, 0)
    sorted_experts, order = ops.topk(chosen, pairs, 0, "min", "value").outputs()
    places = ops.scatter_update(order, order, ops.range(np.int32(0), pairs, np.int32(1), "i32"), 0)
    up_to = ops.less_equal(chosen, np.arange(experts, dtype=np.int32)[:, None])
    ends = ops.reduce_sum(ops.convert(up_to, "i32"), [1])

    def product(rows: Output, weight: Node, bias: Node | None) -> Output:
        matrices, inputs = g.matrix(weight, experts)
        result = grouped_matmul(resized(rows, inputs), matrices, ends)
        if not bias:
            return result
        biases = ops.reshape(g.value(bias), [experts, -1], False)
        return ops.add(result, ops.gather(biases, sorted_experts, 0))

    rows = ops.gather(g.value(x), ops.divide(order, np.int32(choices)), 0)
    inner = product(rows, op["up"], op["up_bias"])
    inner = _activate(inner, op["kind"], op["form"], op["limit"], op["offset"])
    results = product(inner, op["down"], op["down_bias"])
    by_row = ops.reshape(ops.gather(results, places, 0), [-1, choices, width_of(node)], False)
    return ops.reduce_sum(ops.multiply(by_row, ops.unsqueeze(g.value(shares), [2])), [1])


def _activate(x: Output, kind: str, form: str, limit: float, offset: float) -> Output:
    if form == "gated":
        return gated(x, kind, limit, offset)
    activated = ACTIVATIONS[kind](x)
    return ops.power(activated, floats(2)) if form == "squared" else activated
