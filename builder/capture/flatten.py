"""Turns an exported program into a graph over flat tokens."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_leaves, tree_map_only

from aotpack.builder import ops
from aotpack.builder.capture import constants, rules
from aotpack.builder.capture.layout import Layout, as_matrix, joined
from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import Graph, Value
from aotpack.builder.weights import Weight

aten = torch.ops.aten

_LAYOUT_OPS = {
    getattr(aten, name)
    for name in (
        *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
        *("transpose", "permute", "select", "slice", "split", "split_with_sizes", "chunk"),
        *("unbind", "tensor_split"),
    )
}
# Dropout is off, and `to` is checked to keep the type.
_COPIES = {
    aten.contiguous,
    aten.clone,
    aten.alias,
    aten.detach,
    aten.dropout,
    aten.to,
    aten.type_as,
}
_CHECKS = {aten._assert_tensor_metadata, aten._assert_scalar, aten.sym_constrain_range_for_size}


class _Size(int):
    """A number that is known only at run time, at its value in the example."""


def flatten(
    program: ExportedProgram,
    inputs: Mapping[str, Value],
    sizes: Mapping[str, int],
    weight_named: Callable[[str], Weight],
) -> Graph:
    graph = Graph()
    layouts = (
        Layout.plain(graph.add_input(name, v), sizes[v.rows.size] * v.rows.multiple, v.width or 1)
        for name, v in inputs.items()
    )
    results: dict[fx.Node, Any] = {}
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            results[node] = next(layouts)
        elif spec.kind == InputKind.CONSTANT_TENSOR:
            results[node] = Weight.of(node.name, program.constants[spec.target])
        else:
            results[node] = weight_named(str(spec.target))

    for node in _live_calls(program.graph):
        args, kwargs = fx.map_arg((node.args, node.kwargs), results.__getitem__)
        try:
            results[node] = _translate(graph, node, args, kwargs)
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"{_layer_of(node)}: {error}") from None
    outputs = program.graph.output_node().all_input_nodes
    graph.output([as_matrix(graph, results[node]).node for node in outputs])
    graph.prune()
    return graph


def _live_calls(graph: fx.Graph) -> list[fx.Node]:
    for node in list(graph.nodes):
        if getattr(node.target, "overloadpacket", None) in _CHECKS:
            graph.erase_node(node)
    graph.eliminate_dead_code()
    return [node for node in graph.nodes if node.op == "call_function"]


def _translate(graph: Graph, node: fx.Node, args: Any, kwargs: Any) -> Any:
    op: Any = node.target
    example: Any = node.meta.get("val")
    if isinstance(example, torch.SymInt):
        return _Size(_in_example(example))
    if op is operator.getitem:
        return args[0][args[1]]

    packet = getattr(op, "overloadpacket", None)
    operands = tree_leaves((args, kwargs), is_leaf=lambda x: isinstance(x, Layout))
    if packet and not any(isinstance(operand, Layout | _Size) for operand in operands):
        return constants.fold(op, args, kwargs, node.name, example)
    if packet in _COPIES and example.dtype == node.all_input_nodes[0].meta["val"].dtype:
        return args[0]
    if packet in _LAYOUT_OPS and isinstance(x := args[0], Layout):
        places = op(x.places.contiguous(), *args[1:], **kwargs)
        return tree_map_only(Tensor, lambda part: x._replace(places=part), places)

    if packet is aten.cat and all(isinstance(part, Layout) for part in args[0]):
        return joined(*args, **kwargs)

    is_custom = getattr(op, "namespace", None) == ops.NAMESPACE
    if not (op in rules.RULES or is_custom) or any(isinstance(x, _Size) for x in operands):
        raise UnsupportedModelError(f"it uses {op}, which is not among the supported ops")
    shape = tuple(map(_in_example, example.shape))
    if op in rules.RULES:
        return rules.RULES[op](graph, shape, *args, **kwargs)
    names = [argument.name for argument in op._schema.arguments]
    arguments = dict(zip(names, args, strict=False)) | kwargs
    return rules.custom_op(op.__name__.removesuffix(".default"), graph, shape, **arguments)


def _in_example(size: int | torch.SymInt) -> int:
    if isinstance(size, int):
        return size
    if size.node.hint is None:
        raise UnsupportedModelError("the shape of its result depends on its input's values")
    return int(size.node.hint)


def _layer_of(node: fx.Node) -> str:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    path, class_name = stack[-1] if stack else ("", "")
    return f"layer {path.removeprefix('model.')} ({class_name.rpartition('.')[2]})"
