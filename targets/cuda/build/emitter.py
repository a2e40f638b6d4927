"""What a lowering builds its part of the ONNX graph with."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor
from torch.fx import Node

from aotpack.builder.compiler import Lowering
from aotpack.builder.graph import Graph, op_name, value_of, weight_of, width_of
from aotpack.builder.lowering.float32_values import float32_values
from aotpack.builder.lowering.weight_file import Slot, WeightFile
from aotpack.targets.cuda.run.steps import UPDATED, Layer, State

FUSED = "com.microsoft"  # the domain of ONNX Runtime's own ops
_OPSETS = {"": 21, FUSED: 1}
_IR_VERSION = 10

TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.uint8: TensorProto.UINT8,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
}


class Value(NamedTuple):
    name: str
    dtype: torch.dtype


class Emitter:
    """No lowering may ask for a shape at run time: that runs on the host, and bars CUDA graphs."""

    def __init__(
        self, name: str, graph: Graph, lowerings: Mapping[str, Lowering], dtype: torch.dtype
    ) -> None:
        self.dtype = dtype  # of activations and the cache
        self.weights = WeightFile()
        self.layers: list[Layer] = []
        self.states: list[State] = []
        self.results: dict[Node, Any] = {}  # a `Value`, or a list for an op with several
        self._name = name
        self._in_float32 = float32_values(graph)
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        self._updates: list[onnx.ValueInfoProto] = []
        self._initializers: dict[str, TensorProto] = {}
        self._shared: dict[Any, Any] = {}
        for node in graph.calls():
            self.results[node] = lowerings[str(op_name(node))](self, node, **node.kwargs)
        self.model = self._finish(graph.outputs)

    def op(
        self,
        op_type: str,
        *inputs: Value | None,
        domain: str = "",
        dtype: torch.dtype | None = None,
        **attributes: Any,
    ) -> Value:
        """The result has the first input's type, unless `dtype` says otherwise."""
        assert inputs[0]
        return self.op_with_outputs(
            op_type, inputs, [dtype or inputs[0].dtype], domain, attributes
        )[0]

    def op_with_outputs(
        self,
        op_type: str,
        inputs: Sequence[Value | None],
        dtypes: Sequence[torch.dtype | None],
        domain: str = "",
        attributes: Mapping[str, Any] | None = None,
    ) -> list[Value]:
        """An output whose type is None is left out."""
        name = f"{op_type}_{len(self._nodes)}"
        outputs = [Value(f"{name}:{i}", dtype) if dtype else None for i, dtype in enumerate(dtypes)]
        sources, results = ([x.name if x else "" for x in values] for values in (inputs, outputs))
        while not sources[-1]:
            sources.pop()
        self._nodes.append(
            helper.make_node(op_type, sources, results, name, domain=domain, **(attributes or {}))
        )
        return [output for output in outputs if output]

    def value(self, node: Node, dtype: torch.dtype | None = None) -> Value:
        """An op's result, an input, or a weight that is no `Matrix`. Floats come as `dtype`."""
        dtype = dtype or self.dtype
        if node.op == "get_attr":
            weight = weight_of(node)
            slot = Slot(weight.name, dtype, weight.shape)
            return self.stored((weight, dtype), [slot], lambda: [weight.values()])[0]
        if node.op == "placeholder":
            spec = value_of(node)
            shape = [f"{node.name}_rows", spec.width or f"{node.name}_width"]
            value: Value = self.input(node.name, shape, getattr(torch, spec.dtype))
        else:
            value = self.results[node]
        return self.cast(value, dtype) if value.dtype.is_floating_point else value

    def operands(self, node: Node, *operands: Node) -> list[Value]:
        """For an op that takes any float: as activations, unless `node` must stay float32."""
        dtype = torch.float32 if node in self._in_float32 else self.dtype
        return [self.value(x, dtype) for x in operands]

    def input(self, name: str, shape: Sequence[int | str], dtype: torch.dtype) -> Value:
        """An input of the program, or one that run/steps.py derives from them."""
        self._inputs[name] = helper.make_tensor_value_info(name, TYPES[dtype], shape)
        return Value(name, dtype)

    def update(self, table: Value, places: Value, rows: Value) -> None:
        """Writes rows of an input, through an output that the executor binds to the same memory."""
        name = table.name + UPDATED
        sources = [table.name, places.name, rows.name]
        self._nodes.append(helper.make_node("ScatterND", sources, [name], name))
        self._updates.append(helper.make_value_info(name, self._inputs[table.name].type))

    def stored(
        self, key: Any, slots: Sequence[Slot], read: Callable[[], Sequence[Tensor]]
    ) -> list[Value]:
        """Tensors in the external data. See `WeightFile.add`."""
        placed = self.weights.add(key, slots, read)
        for slot in placed:
            tensor = TensorProto(name=slot.name, data_type=TYPES[slot.dtype], dims=slot.shape)
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": f"{self._name}.data", "offset": slot.offset, "length": slot.size}
            for field, value in place.items():
                tensor.external_data.add(key=field, value=str(value))
            self._initializers[slot.name] = tensor
        return [Value(slot.name, slot.dtype) for slot in placed]

    def constant(self, values: Any, dtype: torch.dtype = torch.int64) -> Value:
        array = np.asarray(values, helper.tensor_dtype_to_np_dtype(TYPES[dtype]))

        def make() -> Value:
            name = f"constant_{len(self._initializers)}"
            self._initializers[name] = numpy_helper.from_array(array, name)
            return Value(name, dtype)

        return self.shared((dtype, array.shape, array.tobytes()), make)

    def shared(self, key: Any, make: Callable[[], Value]) -> Value:
        """What several layers need, made once."""
        if key not in self._shared:
            self._shared[key] = make()
        value: Value = self._shared[key]
        return value

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.dtype == dtype:
            return x
        return self.shared((x, dtype), lambda: self.op("Cast", x, dtype=dtype, to=TYPES[dtype]))

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.op("Reshape", x, self.constant(shape))

    def columns(self, x: Value, start: int, end: int) -> Value:
        return self.op("Slice", x, *(self.constant([number]) for number in (start, end, 1)))

    def rows(self, x: Value, indices: Node) -> Value:
        return self.op("Gather", x, self.reshape(self.value(indices), -1))

    def resized(self, x: Value, run: int, wanted: int, runs: int = 1) -> Value:
        """Cuts each run of columns short, or repeats its last column for zeros to meet.

        Pad would do, but this one kernel takes every type and needs no reshaping.
        """
        if run == wanted:
            return x
        columns = np.arange(runs)[:, None] * run + np.arange(wanted).clip(max=run - 1)
        return self.op("Gather", x, self.constant(columns.ravel()), axis=1)

    def _finish(self, outputs: Sequence[Node]) -> onnx.ModelProto:
        described = []
        for index, node in enumerate(outputs):
            name, value = f"output_{index}", self.results.get(node) or self.value(node)
            self._nodes.append(
                helper.make_node("Cast", [value.name], [name], name, to=TensorProto.FLOAT)
            )
            shape: list[int | str] = [f"{name}_rows", width_of(node)]
            described.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        described += self._updates
        inputs, initializers = list(self._inputs.values()), list(self._initializers.values())
        return helper.make_model(
            helper.make_graph(self._nodes, self._name, inputs, described, initializers),
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid(*opset) for opset in _OPSETS.items()],
            producer_name="aotpack",
        )
