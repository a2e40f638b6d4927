"""Replaces the ops that a target has no lowering for by their decompositions."""

import inspect
from collections.abc import Container
from typing import Any

from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from aotpack.builder.graph import Graph, example_of, op_name, op_of, weight_of
from aotpack.builder.ops import NAMESPACE, OPS, by_keyword
from aotpack.builder.passes.constant_folding import fold


def decomposable(lowered: Container[str]) -> set[str]:
    """The ops that are not among `lowered`, and decompose into some that are."""

    def decomposes(name: str) -> bool:
        if name in lowered or not (decomposition := OPS[name].decomposition):
            return False
        parts = inspect.getclosurevars(decomposition).globals.keys() & OPS.keys()
        return all(part in lowered or decomposes(part) for part in parts)

    return set(filter(decomposes, OPS))


def decompose(graph: Graph, names: Container[str]) -> None:
    while node := next((node for node in graph.calls() if op_name(node) in names), None):
        recorder, decomposition = _Recorder(graph, node), op_of(node).decomposition
        assert decomposition
        with graph.inserting_before(node), recorder:
            result = decomposition(**recorder.arguments)
        node.replace_all_uses_with(recorder.sources[result])
        graph.erase_node(node)


class _Recorder(TorchFunctionMode):
    """Runs a decomposition on tensors with no data, and adds a node for each op that it calls."""

    def __init__(self, graph: Graph, node: fx.Node) -> None:
        self._graph = graph
        examples = {operand: example_of(operand) for operand in node.all_input_nodes}
        self.arguments: Any = fx.map_arg(node.kwargs, examples.__getitem__)
        self.sources: dict[Tensor, Any] = {x: operand for operand, x in examples.items()}

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (args, kwargs or {})
        result = func(*args, **given[1])
        if not isinstance(result, Tensor):
            return result
        result = result.to("meta")  # a constant that it makes has data, unlike its operands
        if getattr(func, "namespace", None) == NAMESPACE:
            arguments = tree_map_only(Tensor, self.sources.__getitem__, by_keyword(func, *given))
            self.sources[result] = self._graph.add_op(func._opname, result.shape[1], **arguments)
        else:
            args, kwargs = tree_map_only(Tensor, self._weight, given)
            self.sources[result] = fold(func, args, kwargs, func.__name__, result)
        return result

    def _weight(self, example: Tensor) -> Any:
        if not isinstance(source := self.sources[example], fx.Node):
            return source
        if source.op != "get_attr":
            # Not TypeError: torch's operators turn that into NotImplemented and lose the message.
            raise RuntimeError("a decomposition may apply torch's functions only to weights")
        return weight_of(source)
