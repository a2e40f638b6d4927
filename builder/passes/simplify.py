"""Rewrites that every target wants."""

from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import fx

from aotpack.builder.graph import Graph, arguments_of, op_name, op_of, value_of, weight_of, width_of
from aotpack.builder.passes.columns import shuffle_weights, unshuffle_heads
from aotpack.builder.passes.dump import run_passes
from aotpack.builder.passes.patterns import Call, Var, rewrite, rule
from aotpack.builder.passes.rotations import recognize_rotations
from aotpack.builder.weights import Matrix, Weight


def simplify(program: str, graph: Graph) -> None:
    run_passes(
        program,
        graph,
        recognize_rotations,
        unshuffle_heads,
        merge_duplicates,
        shuffle_weights,
        merge_sibling_linears,
        fuse_gated_activations,
        hoist_row_selection,
    )


def merge_duplicates(graph: Graph) -> None:
    """Also lets a target see that two layers attend to the same keys."""
    seen: dict[object, fx.Node] = {}
    for node in graph.calls():
        if op_of(node).row_wise or op_name(node) == "to_float":
            operands = fx.map_arg(node.kwargs, lambda x: x.meta.get("weight", x))
            if (first := seen.setdefault((node.target, *operands.items()), node)) is not node:
                node.replace_all_uses_with(first)


def merge_sibling_linears(graph: Graph) -> None:
    """Makes one layer of those that share an input, such as q, k and v."""
    groups: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.calls("linear"):
        # A lone output, such as a shared expert's gate, would come between a gate and its half.
        if not is_router(node) and width_of(node) > 1:
            groups.setdefault(arguments_of(node)["x"], []).append(node)
    for siblings in groups.values():
        if len(siblings) == 1:
            continue
        # A gate goes first, where gated_activation looks for it.
        first = siblings[0]
        siblings.sort(key=lambda node: not any(op_name(u) == "activation" for u in node.users))
        calls = [arguments_of(node) for node in siblings]
        weight = Matrix(tuple(part for call in calls for part in weight_of(call["weight"]).parts))
        bounds = [0, *accumulate(map(width_of, siblings))]
        with graph.inserting_before(first):
            bias = _stacked_bias(siblings)
            merged = graph.add_op("linear", bounds[-1], x=calls[0]["x"], weight=weight, bias=bias)
            for node, (start, end) in zip(siblings, pairwise(bounds), strict=True):
                node.replace_all_uses_with(graph.add_columns(merged, start, end))


def is_router(node: fx.Node) -> bool:
    """Whether the result chooses experts, with no other matrix on the way."""
    seen, waiting = {node}, [node]
    while waiting:
        source = waiting.pop()
        for user in source.users:
            if op_name(user) == "top_k" or user.kwargs.get("router_logits") is source:
                return True
            if user not in seen and op_name(user) and _is_light(user):
                seen.add(user)
                waiting.append(user)
    return False


def _is_light(node: fx.Node) -> bool:
    return op_of(node).row_wise and not op_of(node).matrices


def _stacked_bias(linears: list[fx.Node]) -> Weight | None:
    nodes = [arguments_of(node)["bias"] for node in linears]
    if not any(nodes):
        return None
    parts = [
        weight_of(bias) if bias else Weight.of("zeros", torch.zeros(width_of(node)))
        for node, bias in zip(linears, nodes, strict=True)
    ]
    name, width = "+".join(part.name for part in parts), sum(map(width_of, linears))
    return Weight(name, (width,), lambda: torch.cat([part.values() for part in parts]))


def fuse_gated_activations(graph: Graph) -> None:
    rewrite(graph, [_gated_activation])


_GATE = Call("columns", x=Var("x"), start=0, end=Var("half"))
_UP = Call("columns", x=Var("x"), start=Var("half"))


@rule(Call("mul", x=Call("activation", x=_GATE, kind=Var("kind")), other=_UP))
def _gated_activation(
    graph: Graph, node: fx.Node, x: fx.Node, half: int, kind: str
) -> fx.Node | None:
    is_whole = width_of(x) == 2 * half
    return graph.add_op("gated_activation", half, x=x, kind=kind) if is_whole else None


def hoist_row_selection(graph: Graph) -> None:
    """After the last attention, computes only the rows whose output is wanted."""
    for selection in graph.calls("select_rows"):
        x, indices = arguments_of(selection)["x"], arguments_of(selection)["indices"]
        if indices.name != "output_rows":
            continue
        tail = {selection}
        for node in reversed(graph.calls()):
            if op_of(node).row_wise and node.users and tail.issuperset(node.users):
                tail.add(node)
        if x not in tail:
            continue
        tail.remove(selection)
        selected: dict[fx.Node, fx.Node] = {}
        for node in filter(tail.__contains__, list(graph.nodes)):
            for operand in node.all_input_nodes:
                if operand in tail or operand.op == "get_attr":
                    continue
                if operand not in selected:
                    with graph.inserting_before(node):
                        selected[operand] = graph.add_op(
                            "select_rows", width_of(operand), x=operand, indices=indices
                        )
                node.replace_input_with(operand, selected[operand])
            node.meta["value"] = replace(value_of(node), rows=value_of(indices).rows)
        selection.replace_all_uses_with(x)
