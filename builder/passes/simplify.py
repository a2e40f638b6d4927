"""Rewrites that every target wants."""

from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import fx

from aotpack.builder.graph import Graph, arguments_of, op_name, value_of, weight_of, width_of
from aotpack.builder.weights import Matrix, Weight

# Ops whose every row depends only on the same row of their operands.
_ROW_WISE = {
    "linear",
    "rms_norm",
    "layer_norm",
    "activation",
    "gated_activation",
    "add",
    "mul",
    "columns",
    "fused_moe",
}


def simplify(graph: Graph) -> None:
    for rewrite in (merge_sibling_linears, fuse_gated_activations, hoist_row_selection):
        rewrite(graph)
        graph.prune()


def merge_sibling_linears(graph: Graph) -> None:
    """Makes one product of those that share an input, such as q, k and v."""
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
    return any(user.kwargs.get("router_logits") is node for user in node.users)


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
    for node in graph.calls("mul"):
        operands = list(arguments_of(node).values())
        for activated, up in (operands, operands[::-1]):
            gate = arguments_of(activated)["x"] if op_name(activated) == "activation" else None
            if gate and (whole := _whole_of_halves(gate, up)):
                with graph.inserting_before(node):
                    kind = activated.kwargs["kind"]
                    fused = graph.add_op("gated_activation", width_of(node), x=whole, kind=kind)
                node.replace_all_uses_with(fused)


def _whole_of_halves(first: fx.Node, second: fx.Node) -> fx.Node | None:
    if op_name(first) != "columns" or op_name(second) != "columns":
        return None
    whole: fx.Node = arguments_of(first)["x"]
    half = width_of(whole) / 2
    expected = [{"x": whole, "start": 0, "end": half}, {"x": whole, "start": half, "end": 2 * half}]
    return whole if [first.kwargs, second.kwargs] == expected else None


def hoist_row_selection(graph: Graph) -> None:
    """After the last attention, computes only the rows whose output is wanted."""
    for selection in graph.calls("select_rows"):
        x, indices = arguments_of(selection)["x"], arguments_of(selection)["indices"]
        if indices.name != "output_rows":
            continue
        tail = {selection}
        for node in reversed(graph.nodes):
            if op_name(node) in _ROW_WISE and node.users and tail.issuperset(node.users):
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
