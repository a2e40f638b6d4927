"""The check route: runs the package's ONNX file on the CPU, one node at a time.

A node runs on ONNX Runtime's CPU kernel, or on a reference kernel where there is none. Each result
is rounded to the type that it has on the GPU, so what would overflow there overflows here.
A decode step that the GPU would give to our own kernels runs on their references.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

from aotpack.runtime.package import Package
from aotpack.runtime.targets import Array
from aotpack.targets.cuda.run.decode.plan import is_planned, read_plan
from aotpack.targets.cuda.run.decode.reference import run_plan
from aotpack.targets.cuda.run.gpu import ONNX_TYPES
from aotpack.targets.cuda.run.reference_kernels import REFERENCE_KERNELS
from aotpack.targets.cuda.run.steps import UPDATED, Step

_FLOAT16, _BFLOAT16 = map(
    helper.tensor_dtype_to_np_dtype, (TensorProto.FLOAT16, TensorProto.BFLOAT16)
)
_PRODUCTS = ("Gemm", "MatMul", "MatMulNBits")
_WIDE_OUTPUTS = {"GatedDeltaNet": 1}  # float32, whatever the type of the inputs
Kernel = Callable[[list[Any]], list[Array]]


class CheckProgram:
    def __init__(self, package: Package, name: str, threads: int) -> None:
        self._model = onnx.load_model_from_string(bytes(package.view(f"cuda/{name}.onnx")))
        graph, data = self._model.graph, package.view(f"cuda/{name}.data")
        self._plan, self._data = read_plan(package, name), data
        self.input_names = [tensor.name for tensor in graph.input]
        self._constants = {tensor.name: _read(tensor, data) for tensor in graph.initializer}
        self._nodes = [(node, list(node.input), list(node.output)) for node in graph.node]
        self._last_uses = {x: index for index, node in enumerate(graph.node) for x in node.input}
        self._threads = threads
        self._by_node: dict[int, Kernel] = {}
        self._by_form: dict[bytes, Kernel] = {}  # layers are alike, and share sessions

    def allocate(self, name: str, shape: Sequence[int], dtype: str) -> None:
        self._constants[name] = np.zeros(shape, helper.tensor_dtype_to_np_dtype(ONNX_TYPES[dtype]))

    def copy_row(self, names: Sequence[str], source: int, target: int) -> None:
        for table in (self._constants[name] for name in names):
            table[target] = table[source]

    def run(self, step: Step) -> list[Array]:
        values: dict[str, Any] = {**self._constants, **step.arrays}
        with np.errstate(over="ignore", invalid="ignore"):
            if self._plan and is_planned(step):
                return [run_plan(self._plan, self._data, values)[: step.output_rows[0]]]
            for index, (node, inputs, outputs) in enumerate(self._nodes):
                operands = [values[name] if name else None for name in inputs]
                if index not in self._by_node:
                    self._by_node[index] = self._kernel(node, operands)
                values.update(
                    zip(filter(None, outputs), self._by_node[index](operands), strict=True)
                )
                values.update({name: None for name in inputs if self._last_uses[name] == index})
        return [np.array(values[f"output_{i}"])[:rows] for i, rows in enumerate(step.output_rows)]

    def _kernel(self, node: onnx.NodeProto, operands: list[Any]) -> Kernel:
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        if node.op_type == "Cast":
            return lambda x: [x[0].astype(helper.tensor_dtype_to_np_dtype(attributes["to"]))]
        if node.output[0].endswith(UPDATED):
            return _scatter_in_place
        if reference := REFERENCE_KERNELS.get(node.op_type):
            return lambda x: [reference(*x, **attributes).astype(x[0].dtype)]
        alone = self._alone(node, operands)
        if alone not in self._by_form:
            threads = self._threads if node.op_type in _PRODUCTS else 1  # each has its own pool
            self._by_form[alone] = _session_kernel(alone, threads, _WIDE_OUTPUTS.get(node.op_type))
        return self._by_form[alone]

    def _alone(self, node: onnx.NodeProto, operands: list[Any]) -> bytes:
        """A model of this one node in float32, which every CPU kernel takes."""
        inner = onnx.NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.attribute)
        inner.output.extend(name and f"result_{i}" for i, name in enumerate(node.output))
        casts, inputs = [], []
        for index, operand in enumerate(operands):
            name = "" if operand is None else str(index)
            if name:
                element = helper.np_dtype_to_tensor_dtype(_widened(operand.flat[:0]).dtype)
                inputs.append(helper.make_tensor_value_info(name, element, None))
                if element == TensorProto.FLOAT16:  # numpy widens these far more slowly
                    casts.append(
                        helper.make_node("Cast", [name], [f"wide_{name}"], to=TensorProto.FLOAT)
                    )
                    name = f"wide_{name}"
            inner.input.append(name)
        outputs = [helper.make_empty_tensor_value_info(name) for name in inner.output if name]
        model = helper.make_model(
            helper.make_graph([*casts, inner], "node", inputs, outputs),
            ir_version=self._model.ir_version,
            opset_imports=self._model.opset_import,
        )
        return bytes(model.SerializeToString())


def _session_kernel(model: bytes, threads: int, wide_output: int | None) -> Kernel:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])

    def run(operands: list[Any]) -> list[Array]:
        given = {str(index): x for index, x in enumerate(operands) if x is not None}
        results = session.run(None, {name: _widened(x) for name, x in given.items()})
        narrow = next((x.dtype for x in given.values() if x.dtype in (_FLOAT16, _BFLOAT16)), None)
        return [
            x.astype(narrow) if narrow and x.dtype == np.float32 and index != wide_output else x
            for index, x in enumerate(results)
        ]

    return run


def _scatter_in_place(operands: list[Any]) -> list[Array]:
    table, places, rows = operands
    if rows.dtype != table.dtype:
        raise ValueError(f"a CUDA kernel would not write {rows.dtype} to {table.dtype}")
    table[places[:, 0]] = rows
    return [table]


def _widened(x: Array) -> Array:
    return x.astype(np.float32) if x.dtype == _BFLOAT16 else x


def _read(tensor: TensorProto, data: memoryview) -> Array:
    place = {entry.key: entry.value for entry in tensor.external_data}
    if not place:
        return numpy_helper.to_array(tensor)
    raw = data[int(place["offset"]) :][: int(place["length"])]
    return np.frombuffer(raw, helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(
        tensor.dims
    )
