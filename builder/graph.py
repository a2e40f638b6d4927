"""The contract between the builder and the targets: a torch.fx graph of the ops in ops/.

A node is an input, a weight, an op called with keywords only, or the output. Its `meta` holds the
`Value` that it yields, or the `Weight` or `Matrix` that it is.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from aotpack.builder.ops import NAMESPACE, OPS, Op
from aotpack.builder.weights import Matrix, Weight
from aotpack.runtime.package.manifest import ProgramSpec, TensorSpec

GRAPH_VERSION = 1


class Rows(NamedTuple):
    """A number of rows that is known only at run time: `multiple` times a named size."""

    size: str
    multiple: int = 1


@dataclass(frozen=True)
class Value:
    rows: Rows
    width: int | None  # None where it too is known only at run time
    dtype: str = "float32"  # or "int32", or "cache" or "state" for memory that the target lays out
    limit: int | None = None  # what an input's integers must stay below


# The inputs that tell `paged_attention` whose rows are whose, and where their cache is.
PAGING = {
    "query_starts": Value(Rows("bounds"), 1, "int32"),
    "context_lengths": Value(Rows("requests"), 1, "int32"),
    "block_table": Value(Rows("requests"), None, "int32"),
    "cache": Value(Rows("blocks"), None, "cache"),
}
# What the recurrent ops take beside the first two of those.
STATE = {
    "state_slots": Value(Rows("requests"), 1, "int32"),
    "state": Value(Rows("slots"), None, "state"),
}


class Graph(fx.Graph):
    def add_input(self, name: str, value: Value) -> fx.Node:
        node = self.placeholder(name)
        node.meta["value"] = value
        return node

    def add_weight(self, weight: Weight | Matrix) -> fx.Node:
        node = self.create_node("get_attr", "weight")
        node.meta["weight"] = weight
        return node

    def add_op(self, name: str, width: int, /, **arguments: Any) -> fx.Node:
        """Weights among the arguments get nodes of their own."""
        for key, argument in arguments.items():
            if isinstance(argument, Weight | Matrix):
                arguments[key] = self.add_weight(argument)
        op = OPS[name]
        target = op.body if op.is_internal else getattr(getattr(torch.ops, NAMESPACE), name).default
        node = self.create_node("call_function", target, kwargs=arguments, name=name)
        operands = (arguments[op.rows_from], *node.all_input_nodes)
        rows = next(value_of(x).rows for x in operands if x.op != "get_attr")
        node.meta["value"] = Value(rows, width)
        return node

    def add_results(self, call: fx.Node, *widths: int) -> list[fx.Node]:
        """A node for each result of an op that has several."""
        return [self.add_op("result", width, x=call, index=i) for i, width in enumerate(widths)]

    def add_columns(self, x: fx.Node, start: int, end: int) -> fx.Node:
        if (start, end) == (0, width_of(x)):
            return x
        node = self.add_op("columns", end - start, x=x, start=start, end=end)
        node.meta["value"] = replace(value_of(x), width=end - start)
        return node

    def add_regroup(self, x: fx.Node, width: int) -> fx.Node:
        size, multiple = value_of(x).rows
        node = self.add_op("regroup", width, x=x, width=width)
        node.meta["value"] = Value(Rows(size, multiple * width_of(x) // width), width)
        return node

    @property
    def inputs(self) -> list[fx.Node]:
        return list(self.find_nodes(op="placeholder"))

    @property
    def outputs(self) -> list[fx.Node]:
        return list(self.output_node().args[0])  # type: ignore[arg-type]

    def calls(self, *names: str) -> list[fx.Node]:
        """The nodes of the ops named, or of all ops, in order."""
        calls = (node for node in self.nodes if node.op == "call_function")
        return [node for node in calls if not names or op_name(node) in names]

    def stateful_calls(self) -> list[fx.Node]:
        return [node for node in self.calls() if op_of(node).state_shape]

    def weights(self) -> Iterator[fx.Node]:
        return (node for node in self.nodes if node.op == "get_attr")

    def prune(self) -> None:
        for node in reversed(self.nodes):
            if not node.users and node.op in ("call_function", "get_attr"):
                self.erase_node(node)

    def clone(self) -> "Graph":
        copy = Graph()
        copy.output(copy.graph_copy(self, {}))
        return copy

    def signature(self) -> ProgramSpec:
        return {
            "inputs": [_spec(node.name, value_of(node)) for node in self.inputs],
            "outputs": [_spec(f"output_{i}", value_of(n)) for i, n in enumerate(self.outputs)],
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "graph_version": GRAPH_VERSION,
            "inputs": self.signature()["inputs"],
            "nodes": [_node_to_json(node) for node in self.calls()],
            "outputs": [node.name for node in self.outputs],
        }

    def reference_state(self, slots: int) -> Tensor:
        """Zeros for the `state` that `evaluate` takes."""
        sizes = [math.prod(state_shape_of(node)) for node in self.stateful_calls()]
        return torch.zeros(len(sizes), slots, max(sizes, default=0))

    def evaluate(
        self, inputs: Mapping[str, Tensor], watch: Callable[[fx.Node, Tensor], None] | None = None
    ) -> list[Tensor]:
        """Runs each op's reference: what a target's result is held to. `watch` sees each result."""
        results = {node: inputs[node.name] for node in self.inputs}
        last_readers = {x: node for node in self.nodes for x in node.all_input_nodes}

        def fetch(node: fx.Node) -> Any:
            return weight_of(node).values() if node.op == "get_attr" else results[node]

        for node in self.calls():
            results[node] = node.target(**fx.map_arg(node.kwargs, fetch))  # type: ignore[operator]
            if watch:
                watch(node, results[node])
            for operand in node.all_input_nodes:
                if last_readers[operand] is node:
                    results.pop(operand, None)
        return [results[node] for node in self.outputs]


def op_name(node: Any) -> str | None:
    is_call = isinstance(node, fx.Node) and node.op == "call_function"
    return str(node.target.__name__).removesuffix(".default") if is_call else None


def op_of(node: fx.Node) -> Op:
    return OPS[str(op_name(node))]


def arguments_of(node: fx.Node) -> dict[str, Any]:
    return dict(node.kwargs)


def value_of(node: fx.Node) -> Value:
    value: Value = node.meta["value"]
    return value


def width_of(node: fx.Node) -> int:
    width = value_of(node).width
    assert width is not None
    return width


def weight_of(node: fx.Node) -> Any:
    return node.meta["weight"]


def matrix_of(linear: fx.Node) -> Matrix:
    matrix: Matrix = weight_of(arguments_of(linear)["weight"])
    return matrix


def set_matrix(linear: fx.Node, matrix: Matrix) -> None:
    arguments_of(linear)["weight"].meta["weight"] = matrix


def span_of(node: fx.Node) -> int | None:
    """See `Op.span`."""
    span = op_of(node).span
    given: Any = node.kwargs[span] if isinstance(span, str) else span
    return len(example_of(given)) if isinstance(given, fx.Node) else given


def state_shape_of(node: fx.Node) -> tuple[int, ...]:
    """Of what a recurrent op keeps for one request."""
    shape = op_of(node).state_shape
    assert shape
    return shape(**fx.map_arg(node.kwargs, example_of))


def example_of(node: fx.Node) -> Tensor:
    """A tensor of the node's shape, with no data."""
    if node.op == "get_attr":
        return torch.empty(weight_of(node).shape, device="meta")
    value = value_of(node)
    dtype = torch.int32 if value.dtype == "int32" else torch.float32
    return torch.empty(value.rows.multiple, value.width or 1, dtype=dtype, device="meta")


def _spec(name: str, value: Value) -> TensorSpec:
    size, multiple = value.rows
    return TensorSpec(name=name, dtype=value.dtype, rows=size, multiple=multiple, width=value.width)


def _node_to_json(node: fx.Node) -> dict[str, Any]:
    def reference(argument: fx.Node) -> dict[str, Any]:
        if argument.op != "get_attr":
            return {"value": argument.name}
        weight = weight_of(argument)
        weight_format = weight.format if isinstance(weight, Matrix) else "f32"
        described = {"weight": weight.name, "shape": weight.shape, "format": weight_format}
        marks = ("calibrated", "centered", "kept", "rotated") if isinstance(weight, Matrix) else ()
        return described | {mark: True for mark in marks if getattr(weight, mark)}

    arguments = fx.map_arg(node.kwargs, reference)
    return {**_spec(node.name, value_of(node)), "op": op_name(node), "arguments": arguments}
