"""Turns an exported program into a graph whose every value is a matrix of [tokens, width].

Each exported tensor becomes a `Weight`, if it depends on no input, or else a `Layout`: a node of
the new graph, and an index tensor that says where in that node each of its elements lies. A view
is run on the index, and leaves no op. An op that computes looks at the index to see whether it can
work on the node as it is.

Take a norm of each head, with 2 tokens and 2 heads of 2 columns:

    exported op              index of its result                     added to the graph
    q = linear(x)            [[0, 1, 2, 3], [4, 5, 6, 7]]            a = linear(x)
    q = q.view(-1, 2, 2)     [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]
    q = q.transpose(0, 1)    [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
    q = rms_norm(q, w)       the same, over b                        b = rms_norm(a, w)
    q = q.transpose(0, 1)    [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]
    y = linear(q.flatten(1)) [[0, 1, 2, 3], [4, 5, 6, 7]]            c = linear(b)

The norm is allowed because each row of its index is a run of adjacent columns of one token. The
last layer is allowed because its input's index counts up from 0. Without the second transpose a row
would hold two tokens, and the layer would be refused by name.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_leaves, tree_map_only

from aotpack.builder.capture import rules
from aotpack.builder.capture.layout import Layout, as_matrix, joined
from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import Graph, Value
from aotpack.builder.passes.constant_folding import fold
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
        return fold(op, args, kwargs, node.name, example)
    if packet in _COPIES and example.dtype == node.all_input_nodes[0].meta["val"].dtype:
        return args[0]
    if packet in _LAYOUT_OPS and isinstance(x := args[0], Layout):
        indices = op(x.indices.contiguous(), *args[1:], **kwargs)
        return tree_map_only(Tensor, lambda part: x._replace(indices=part), indices)

    if packet is aten.cat and all(isinstance(part, Layout) for part in args[0]):
        return joined(*args, **kwargs)

    rule = rules.find_rule(op)
    if not rule or any(isinstance(x, _Size) for x in operands):
        raise UnsupportedModelError(f"it uses {op}, which is not among the supported ops")
    return rule(graph, tuple(map(_in_example, example.shape)), *args, **kwargs)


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
