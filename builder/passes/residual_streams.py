"""Keeps residual streams within float16's range, by scaling them down.

A norm gives the same result for any multiple of its input, if its epsilon moves to match. So a
stream that only norms read may be scaled, and with a power of two that changes no digit.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from aotpack.builder.graph import Graph, arguments_of, op_name, weight_of, width_of
from aotpack.builder.ops import LINEARS, NORMS
from aotpack.builder.weights import Weight

# Room for a million. A smaller scale would make ordinary activations subnormal.
STREAM_SCALE = 1 / 16

_SCALE_NAME = "stream_scale"
_STREAM_OPS = ("add", "regroup")  # they scale as their operands do


def scale_residual_streams(graph: Graph) -> None:
    """No matrix changes: scaled, its float16 scales would be subnormal and lose digits."""
    for stream in list(_streams(graph)):
        if all(user in stream or op_name(user) in NORMS for n in stream for user in n.users):
            _scale(graph, stream)
    graph.prune()


def has_scaled_streams(graph_json: Mapping[str, Any]) -> bool:
    others = (node["arguments"]["other"] for node in graph_json["nodes"] if node["op"] == "mul")
    return any(other.get("weight") == _SCALE_NAME for other in others)


def _streams(graph: Graph) -> Iterator[list[Node]]:
    """Each connected set of adds and regroups, in the graph's order."""
    seen: set[Node] = set()
    for start in graph.calls("add"):
        found, waiting = set(), [start]
        while waiting:
            if (node := waiting.pop()) not in seen and op_name(node) in _STREAM_OPS:
                seen.add(node)
                found.add(node)
                waiting += [*node.all_input_nodes, *node.users]
        if found:
            yield [node for node in graph.calls() if node in found]


def _scale(graph: Graph, stream: list[Node]) -> None:
    scaled = list(stream)
    sources = dict.fromkeys(x for node in stream for x in node.all_input_nodes if x not in stream)
    for source in sources:
        is_private = all(user in stream or op_name(user) in NORMS for user in source.users)
        if op_name(source) in LINEARS and is_private:
            # Before the product, whose own result may be the first to overflow.
            for name in ("x", "bias"):
                if operand := arguments_of(source)[name]:
                    source.update_kwarg(name, _scaled(graph, operand, before=source))
            scaled.append(source)
            continue
        readers = [node for node in stream if node in source.users]
        scaled_source = _scaled(graph, source, before=readers[0])
        for reader in readers:
            reader.replace_input_with(source, scaled_source)
    for norm in [user for node in scaled for user in node.users if op_name(user) in NORMS]:
        norm.update_kwarg("epsilon", arguments_of(norm)["epsilon"] * STREAM_SCALE**2)


def _scaled(graph: Graph, node: Node, before: Node) -> Node:
    with graph.inserting_before(before):
        if node.op != "get_attr":
            return graph.add_op("mul", width_of(node), x=node, other=_factors(width_of(node)))
        whole = weight_of(node)
        return graph.add_weight(
            Weight(f"{whole.name}.scaled", whole.shape, lambda: whole.values() * STREAM_SCALE)
        )


@cache  # so that a package stores each once
def _factors(width: int) -> Weight:
    return Weight.of(_SCALE_NAME, torch.full((width,), STREAM_SCALE))
