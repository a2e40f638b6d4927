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

The norm takes the node as it is, because each row of its index is a run of adjacent columns of one
token. So does the last layer, because its input's index counts up from 0. Any other order within a
token would cost a `take_columns`. Without the second transpose a row would hold two tokens, and the
layer would be refused by name.

Three kinds of tensor are no such matrix, and wait until an op makes one of them: `Sized`, `Scores`
and `Complex`.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import decomposition_table
from torch._ops import HigherOrderOperator
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_leaves, tree_map_only

from aotpack.builder.capture import rules
from aotpack.builder.capture.layout import Layout, Result, as_matrix
from aotpack.builder.capture.mutations import remove_mutations
from aotpack.builder.capture.rules import complex_numbers, scores, token_axis
from aotpack.builder.capture.rules.compositions import COMPOSITIONS
from aotpack.builder.capture.sized import Size, Sized, in_example
from aotpack.builder.capture.tracing import trace
from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import Graph, Value
from aotpack.builder.passes.constant_folding import fold
from aotpack.builder.weights import Weight

aten = torch.ops.aten

_CHECKS = {
    aten._assert_tensor_metadata,
    aten._assert_scalar,
    aten._assert_async,
    aten.sym_constrain_range_for_size,
}


def flatten(
    program: ExportedProgram,
    inputs: Mapping[str, Value],
    sizes: Mapping[str, int],
    weight_named: Callable[[str], Weight],
) -> Graph:
    graph = Graph()
    layouts = {
        name: Layout.plain(
            graph.add_input(name, v), sizes[v.rows.size] * v.rows.multiple, v.width or 1
        )
        for name, v in inputs.items()
    }
    given, operands = iter(layouts.values()), list[Any]()
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            operands.append(next(given))
        elif spec.kind == InputKind.CONSTANT_TENSOR:
            operands.append(Weight.of(spec.arg.name, program.constants[spec.target]))
        else:
            operands.append(weight_named(str(spec.target)))
    outputs = Flattener(graph, layouts).run(program.graph, operands)
    graph.output([as_matrix(graph, output).node for output in outputs])
    graph.prune()
    return graph


class Flattener:
    """Adds to `graph` what exported ops compute."""

    def __init__(self, graph: Graph, inputs: Mapping[str, Layout]) -> None:
        self._graph, self._inputs = graph, inputs
        self._made: dict[Sized, Any] = {}
        self._inlining: list[Any] = []

    def run(self, exported: fx.Graph, operands: Sequence[Any]) -> Any:
        results = dict(zip(exported.find_nodes(op="placeholder"), operands, strict=True))
        _tidy(exported)
        for node in exported.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), results.__getitem__)
            if node.op == "get_attr":
                results[node] = Weight.of(node.name, getattr(exported.owning_module, node.target))
            elif node.op == "call_function":
                try:
                    results[node] = self._translate(node, args, kwargs)
                except UnsupportedModelError as error:
                    raise _in_layer(error, node) from None
        return fx.map_arg(exported.output_node().args[0], results.__getitem__)

    def inline(
        self, function: Callable[..., Any], operands: Any, examples: Any, lowered: bool = False
    ) -> Any:
        """Calls a PyTorch function. `operands` and `examples` are each args and kwargs."""
        traced, structure = trace(function, examples, lowered)
        pairs = zip(tree_leaves(operands), tree_leaves(examples), strict=True)
        tensors = [operand for operand, example in pairs if isinstance(example, Tensor)]
        return structure.unflatten(self.run(traced.graph, tensors))

    def _translate(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op: Any = node.target
        example: Any = node.meta.get("val")
        if isinstance(example, torch.SymInt | torch.SymFloat):
            return Size(example)
        if op is operator.getitem and not isinstance(args[0], Sized):
            return args[0][args[1]]
        kinds = set(map(type, tree_leaves((args, kwargs))))
        if kinds.isdisjoint({Layout, scores.Scores, complex_numbers.Complex}):
            is_sized = not kinds.isdisjoint({Size, Sized})
            return (
                Sized(node, args, kwargs)
                if is_sized
                else fold(op, args, kwargs, node.name, example)
            )
        if scores.Scores in kinds or scores.takes_biases(op):
            return scores.translate(self._graph, op, _result_of(node), *args, **kwargs)
        return self._compute(node, *tree_map_only(Sized, self._as_layout, (args, kwargs)))

    def _as_layout(self, sized: Sized) -> Any:
        if sized not in self._made:
            operands = tree_leaves((sized.args, sized.kwargs))
            if any(isinstance(x, Sized) for x in operands):
                given = tree_map_only(Sized, self._as_layout, (sized.args, sized.kwargs))
                self._made[sized] = self._translate(sized.node, *given)
            else:
                self._made[sized] = token_axis.made(self._graph, self._inputs, sized)
        return self._made[sized]

    def _compute(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op: Any = node.target
        if rules.makes_constant(op):
            return token_axis.made(self._graph, self._inputs, Sized(node, args, kwargs))
        if rules.moves_elements(op):
            args, kwargs = tree_map_only(Size, Size.in_example, (args, kwargs))
        elif any(isinstance(x, Size) for x in tree_leaves((args, kwargs))):
            raise UnsupportedModelError("its result depends on how many tokens there are")
        result = _result_of(node)
        if complex_numbers.is_involved(result, args):
            return complex_numbers.translate(self._graph, op, result, *args, **kwargs)
        examples = fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
        translated = rules.apply(self._graph, op, result, (args, kwargs), examples)
        if translated is not NotImplemented:
            return translated
        return self._in_simpler_ops(op, (args, kwargs), examples)

    def _in_simpler_ops(self, op: Any, operands: Any, examples: Any) -> Any:
        refusal = UnsupportedModelError(f"it uses {op}, which the primitives do not express")
        if composition := COMPOSITIONS.get(getattr(op, "overloadpacket", None)):
            try:
                return self.inline(composition, operands, examples)
            except TypeError as error:  # an option that ours does not take
                raise refusal from error
        if op in self._inlining:
            raise refusal
        self._inlining.append(op)
        try:
            return self.inline(decomposition_table.get(op, op), operands, examples, lowered=True)
        except Exception as error:  # torch has none, or it is made of other ops that we lack
            raise refusal from error
        finally:
            self._inlining.pop()


def _tidy(exported: fx.Graph) -> None:
    while regions := [x for x in exported.nodes if isinstance(x.target, HigherOrderOperator)]:
        for region in regions:
            _open_region(exported, region)
    for node in list(exported.nodes):
        if getattr(node.target, "overloadpacket", None) in _CHECKS:
            exported.erase_node(node)
    remove_mutations(exported)
    exported.eliminate_dead_code()


def _open_region(exported: fx.Graph, region: Any) -> None:
    """One is a part of `forward` that runs without gradients, or without autocasting."""
    if region.target._name not in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
        error = UnsupportedModelError(f"it has control flow on values ({region.target._name})")
        raise _in_layer(error, region)
    start = next(i for i, x in enumerate(region.args) if isinstance(x, fx.Node))
    body = getattr(exported.owning_module, region.args[start].target)
    operands = dict(
        zip(body.graph.find_nodes(op="placeholder"), region.args[start + 1 :], strict=True)
    )
    for inner in body.graph.find_nodes(op="get_attr"):  # a region within this one
        name = f"{region.name}_{inner.target}"
        setattr(exported.owning_module, name, getattr(body, inner.target))
        inner.target = name
    with exported.inserting_before(region):
        results: Any = exported.graph_copy(body.graph, operands)
    for item in list(region.users):
        item.replace_all_uses_with(results[item.args[1]])
        exported.erase_node(item)
    exported.erase_node(region)


def _result_of(node: fx.Node) -> Result:
    """Of the first, where there are several."""
    example = tree_leaves(node.meta["val"])[0]
    return Result(tuple(map(in_example, example.shape)), example.dtype)


def _in_layer(error: UnsupportedModelError, node: fx.Node) -> UnsupportedModelError:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    if not stack or str(error).startswith("layer "):
        return error
    path, class_name = stack[-1]
    layer = f"layer {path.removeprefix('model.')} ({class_name.rpartition('.')[2]})"
    return UnsupportedModelError(f"{layer}: {error}")
