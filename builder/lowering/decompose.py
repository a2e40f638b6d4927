"""Replaces the ops that a target has no lowering for by their decompositions."""

from collections.abc import Container
from typing import Any

import torch
from torch import fx

from aotpack.builder.capture.flatten import Flattener
from aotpack.builder.capture.layout import Layout, as_matrix
from aotpack.builder.graph import Graph, example_of, op_name, op_of, value_of, weight_of
from aotpack.builder.ops import OPS

_EXAMPLE_ROWS = 3


def decomposable(lowered: Container[str]) -> set[str]:
    """The ops that are not among `lowered`, and decompose into some that are."""

    def decomposes(name: str) -> bool:
        if name in lowered or not OPS[name].decomposition:
            return False
        return all(part in lowered or decomposes(part) for part in OPS[name].parts)

    return set(filter(decomposes, OPS))


def decompose(graph: Graph, names: Container[str]) -> set[str]:
    """Returns those that it met, in the graph or in another's decomposition."""
    met = set()
    while nodes := [node for node in graph.calls() if op_name(node) in names]:
        for node in nodes:
            met.add(str(op_name(node)))
            decomposition = op_of(node).decomposition
            assert decomposition
            operands, examples = (((), fx.map_arg(node.kwargs, f)) for f in (_operand, _example))
            with graph.inserting_before(node):
                result = Flattener(graph, {}).inline(decomposition, operands, examples)
                node.replace_all_uses_with(as_matrix(graph, result).node)
        graph.prune()
    return met


def _operand(node: fx.Node) -> Any:
    return weight_of(node) if node.op == "get_attr" else Layout.plain(node, *_example(node).shape)


def _example(node: fx.Node) -> Any:
    example = example_of(node)
    if node.op == "get_attr":
        return example
    rows = _EXAMPLE_ROWS * value_of(node).rows.multiple
    return torch.empty(rows, example.shape[1], dtype=example.dtype, device="meta")
