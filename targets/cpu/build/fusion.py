"""Moves small ops into their neighbours, where the values are still in cache."""

from collections.abc import Set
from itertools import pairwise

from torch import fx

from aotpack.builder.graph import Graph, arguments_of, op_name, weight_of
from aotpack.targets.cpu.build.packing import scratch_row_bytes

_ATTENTIONS = ("paged_attention", "mm_encoder_attention")


def fuse(graph: Graph, fusible: Set[str]) -> None:
    """Only the ops in `fusible` are touched. Their nodes gain arguments that ops.py lacks."""
    if "linear" in fusible:
        _fuse_activations(graph, fusible)
        _fuse_residuals(graph, fusible)
        _fuse_norms(graph, fusible)
        _fuse_rounding(graph)
    if "apply_rotary_emb" in fusible:
        _fuse_rotary(graph, fusible)


def _fuse_activations(graph: Graph, fusible: Set[str]) -> None:
    for node in graph.calls("activation", "gated_activation"):
        x = arguments_of(node)["x"]
        if op_name(node) in fusible and _can_extend(x, unless=("activation", "residual")):
            gated = op_name(node) == "gated_activation"
            _absorb(graph, x, node, activation=node.kwargs["kind"], gated=gated)


def _fuse_residuals(graph: Graph, fusible: Set[str]) -> None:
    for node in graph.calls("add"):
        operands = list(arguments_of(node).values())
        for x, residual in (operands[::-1], operands):
            if "add" in fusible and x is not residual and _can_extend(x, unless=("residual",)):
                _absorb(graph, x, node, residual=residual)
                break


def _fuse_norms(graph: Graph, fusible: Set[str]) -> None:
    """A norm runs within the linear layer that comes next, if that one reads it."""
    for node, after in pairwise(graph.calls()):
        is_norm = op_name(node) in {"rms_norm", "layer_norm"} & fusible
        if is_norm and op_name(after) == "linear" and after.kwargs["x"] is node:
            node.update_kwarg("deferred", True)
            after.update_kwarg("norm_input", node.kwargs["x"])  # it must live until then


def _fuse_rounding(graph: Graph) -> None:
    """A layer whose only reader multiplies integers writes them, and no floats."""
    for node in graph.calls("linear"):
        x, matrix = arguments_of(node)["x"], weight_of(arguments_of(node)["weight"])
        is_private = _can_extend(x, unless=()) and node.kwargs.get("residual") is not x
        if is_private and scratch_row_bytes(matrix):
            x.update_kwarg("rounded_for", node.kwargs["weight"])


def _fuse_rotary(graph: Graph, fusible: Set[str]) -> None:
    for node in graph.calls(*_ATTENTIONS):
        q, k = turned = arguments_of(node)["q"], arguments_of(node)["k"]
        if op_name(node) not in fusible or q is k:
            continue
        if not all(op_name(x) == "apply_rotary_emb" for x in turned):
            continue
        alike = {"table": q.kwargs["table"], "head_dim": node.kwargs["head_dim"]}
        if all(x.kwargs.items() >= alike.items() for x in turned):
            plain = {"q": q.kwargs["x"], "k": k.kwargs["x"], "rotary_table": alike["table"]}
            node.kwargs = {**node.kwargs, **plain}
    graph.prune()


def _can_extend(node: fx.Node, unless: tuple[str, ...]) -> bool:
    return op_name(node) == "linear" and len(node.users) == 1 and not set(unless) & set(node.kwargs)


def _absorb(graph: Graph, linear: fx.Node, user: fx.Node, **arguments: fx.node.Argument) -> None:
    user.prepend(linear)  # the residual may be computed in between
    linear.kwargs = {**linear.kwargs, **arguments}
    linear.meta["value"] = user.meta["value"]
    user.replace_all_uses_with(linear)
    graph.erase_node(user)
