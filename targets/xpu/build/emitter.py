"""What a lowering builds its part of the OpenVINO model with."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch
from torch.fx import Node

from aotpack.builder.compiler import Lowering
from aotpack.builder.graph import Graph, op_name, value_of, weight_of, width_of
from aotpack.builder.lowering.float32_values import float32_values
from aotpack.builder.lowering.weight_file import (
    Slot,
    WeightFile,
    in_whole_groups,
    nibbles,
    round_up,
)
from aotpack.builder.quantization.formats import FLOAT_FORMATS, GROUP
from aotpack.builder.weights import Matrix, Weight
from aotpack.targets.xpu.run.ir import ZERO_BYTES, Layer

Output = Any  # an OpenVINO node, or one of its outputs

WIDENED = ".widened"  # ends the name of a Convert that must not be folded into its weight

TYPES = {
    torch.float32: ov.Type.f32,
    torch.float16: ov.Type.f16,
    torch.int8: ov.Type.i8,
    torch.uint8: ov.Type.u4,
}


class Emitter:
    """Values are float32 or int32 matrices. The device narrows the floats to `precision`."""

    def __init__(self, graph: Graph, lowerings: Mapping[str, Lowering], precision: str) -> None:
        self.precision = precision  # "f32" or "f16": of the cache, and of a GPU's arithmetic
        self.weights = WeightFile(start=ZERO_BYTES)
        self.stored: dict[str, Slot] = {}  # the parameters that stand in for weights
        self.layers: list[Layer] = []  # those with a cache
        self._parameters: dict[str, Output] = {}
        self._values: dict[Node, Output] = {}
        self._shared: dict[Any, Any] = {}
        self._extra_outputs: dict[str, Output] = {}
        in_float32 = float32_values(graph)
        for node in graph.calls():
            self._values[node] = lowerings[str(op_name(node))](self, node, **node.kwargs)
            if node in in_float32:
                self._keep_in_float32(node)
        outputs = {f"output_{i}": self.value(node) for i, node in enumerate(graph.outputs)}
        results = []
        for name, output in (outputs | self._extra_outputs).items():
            results.append(ops.result(output, name=name))
            results[-1].output(0).get_tensor().set_names({name})
        self.model = ov.Model(results, list(self._parameters.values()), "aotpack")

    def value(self, node: Node) -> Output:
        """An op's result, an input, or a weight that is no `Matrix`."""
        if node.op == "placeholder":
            value = value_of(node)
            return self.input(node.name, [-1, value.width or -1], ov.Type(np.dtype(value.dtype)))
        if node.op == "get_attr":
            return self.constant(weight_of(node))
        return self._values[node]

    def runs(self, node: Node, length: int) -> Output:
        """[rows, runs, length], such as a row's heads."""
        return ops.reshape(self.value(node), [0, width_of(node) // length, length], True)

    def constant(self, weight: Weight) -> Output:
        slot = Slot(weight.name, torch.float32, weight.shape)
        (slot,) = self.weights.add(weight, [slot], lambda: [weight.values()])
        return self._weight(slot)

    def input(self, name: str, shape: list[int], dtype: Any = ov.Type.i32) -> Output:
        """An input of the program, or one that run/inputs.py derives from them."""
        if name not in self._parameters:
            self._parameters[name] = ops.parameter(ov.PartialShape(shape), dtype, name=name)
            self._parameters[name].output(0).set_names({name})
        return self._parameters[name]

    def output(self, name: str, value: Output) -> None:
        self._extra_outputs[name] = value

    def shared(self, key: Any, make: Callable[[], Any]) -> Any:
        """What several layers need, made once."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def matrix(self, node: Node, experts: int | None = None) -> tuple[Output, int]:
        """[outputs, inputs], or that for each expert, and its inputs: levels pad them with zeros.

        OpenVINO knows this pattern as a compressed weight, and expands it inside its kernels.
        """
        matrix: Matrix = weight_of(node)
        rows, inputs = matrix.shape
        leading = (experts, rows // experts) if experts else (rows,)
        values, *scales = self._matrix_parts(matrix, leading)
        if not scales:
            return _widened(values), inputs
        whole = round_up(inputs, GROUP)
        levels = ops.convert(values, "f16")
        if zero_points := scales[1:]:
            levels = ops.subtract(levels, ops.convert(zero_points[0], "f16"))
        groups = ops.multiply(levels, scales[0])
        return ops.convert(ops.reshape(groups, [*leading, whole], False), "f32"), whole

    def matrix_rows(self, node: Node, indices: Output) -> Output:
        """Expands only these rows of a matrix."""
        matrix: Matrix = weight_of(node)
        rows, inputs = matrix.shape
        if matrix.format == "int4":  # nibbles cannot be gathered, but OpenVINO fuses this
            return resized(ops.gather(self.matrix(node)[0], indices, 0), inputs)
        parts = self._matrix_parts(matrix, (rows,))
        if len(parts) == 1:
            return ops.gather(_widened(parts[0]), indices, 0)
        groups = ops.multiply(*(ops.convert(ops.gather(x, indices, 0), "f32") for x in parts))
        return resized(ops.reshape(groups, [0, round_up(inputs, GROUP)], True), inputs)

    def _keep_in_float32(self, node: Node) -> None:
        """Marks all that its lowering made, back to the operands, and its constants."""
        operands = (self.value(x) for x in node.all_input_nodes if x.op != "get_attr")
        seen = {_node_of(x).get_instance_id() for x in operands}
        waiting = [_node_of(self.value(node))]
        while waiting:
            if (made := waiting.pop()).get_instance_id() not in seen:
                seen.add(precise(made).get_instance_id())
                waiting += map(_node_of, made.input_values())

    def _matrix_parts(self, matrix: Matrix, leading: tuple[int, ...]) -> list[Output]:
        """Floats, or else levels, scales and any zero points."""
        key, inputs = (matrix, leading), matrix.shape[1]
        if matrix.format in FLOAT_FORMATS:
            slot = Slot(matrix.name, FLOAT_FORMATS[matrix.format], (*leading, inputs))
            (slot,) = self.weights.add(key, [slot], lambda: [matrix.encoded().values])
            return [self._weight(slot)]
        groups = (*leading, -(-inputs // GROUP))
        scales = Slot(f"{matrix.name}.scales", torch.float16, (*groups, 1))
        if matrix.format == "int8":
            slots = [Slot(matrix.name, torch.int8, (*groups, GROUP)), scales]
            placed = self.weights.add(key, slots, lambda: in_whole_groups(matrix.encoded()))
            return list(map(self._weight, placed))

        def read() -> list[torch.Tensor]:
            levels, scales, zero_points = in_whole_groups(matrix.encoded())
            return [nibbles(levels), scales, nibbles(zero_points.flatten())]

        slots = [
            Slot(matrix.name, torch.uint8, (*groups, GROUP // 2)),
            scales,
            Slot(f"{matrix.name}.zero_points", torch.uint8, (-(-math.prod(groups) // 2),)),
        ]
        shapes = [(*groups, GROUP), scales.shape, scales.shape]
        return list(map(self._weight, self.weights.add(key, slots, read), shapes))

    def _weight(self, slot: Slot, shape: tuple[int, ...] | None = None) -> Output:
        """`shape` is for a slot whose bytes hold two numbers each."""
        self.stored[slot.name] = slot
        return self.input(slot.name, list(shape or slot.shape), TYPES[slot.dtype])


def _node_of(x: Output) -> Output:
    return x.get_node() if isinstance(x, ov.Output) else x


def _widened(weight: Output) -> Output:
    if weight.get_element_type() == ov.Type.f32:
        return weight
    return ops.convert(weight, "f32", name=weight.get_friendly_name() + WIDENED)


def floats(value: Any) -> Output:
    return ops.constant(np.asarray(value, np.float32))


def as_rows(x: Output, node: Node) -> Output:
    return ops.reshape(x, [0, width_of(node)], True)


def flat(column: Output) -> Output:
    return ops.reshape(column, [-1], False)


def span(x: Output, start: int, end: int) -> Output:
    """Part of the last axis."""
    return ops.slice(x, [start], [end], [1], [len(x.get_output_partial_shape(0)) - 1])


def resized(x: Output, width: int) -> Output:
    """Cuts the last axis to `width`, or adds zeros."""
    shape = x.get_output_partial_shape(0)
    missing, zeros = width - shape[len(shape) - 1].get_length(), [0] * len(shape)
    if missing > 0:
        return ops.pad(x, zeros, [*zeros[1:], missing], "constant")
    return span(x, 0, width) if missing else x


def precise(node: Output) -> Output:
    """Keeps a node in float32 on a device that computes in float16."""
    node.get_rt_info()["precise_0"] = ""
    return node
