"""The least work that a model's linear layers need, read from its graph."""

import math
from typing import Any, NamedTuple

from aotpack.runtime.package import Package
from aotpack.runtime.package.tasks import main_program

_BITS = {"f32": 32, "bf16": 16, "f16": 16, "int8": 8.25, "int4": 4.25}  # with their scales
_CENTERED_INT4_BITS = 4.5  # its groups are half the size


class Cost(NamedTuple):
    step_bytes: float  # of weights that a step of one token reads
    token_operations: float  # multiplies and adds for every token
    output_operations: float  # and more, for a token whose output is wanted


def cost_of(package: Package) -> Cost:
    graph = package.json(f"graphs/{main_program(package.manifest)}.json")
    widths = {node["name"]: node["width"] for node in graph["nodes"]}
    step_bytes, operations = 0.0, {"tokens": 0.0, "outputs": 0.0}
    for node in graph["nodes"]:
        for matrix, share in _matrices(node, widths):
            weights = share * math.prod(matrix["shape"])
            step_bytes += weights * _bits(matrix) / 8
            operations["outputs" if node["rows"] == "outputs" else "tokens"] += 2 * weights
    return Cost(step_bytes, operations["tokens"], operations["outputs"])


def _bits(matrix: dict[str, Any]) -> float:
    if matrix["format"] == "int8" and matrix.get("rotated"):
        return 8 + _BITS["f32"] / int(matrix["shape"][1])  # one scale a row
    return _CENTERED_INT4_BITS if matrix.get("centered") else _BITS[matrix["format"]]


def _matrices(node: dict[str, Any], widths: dict[str, int]) -> list[tuple[Any, float]]:
    """Each with the share of it that one token uses."""
    arguments = node["arguments"]
    if node["op"] == "routed_experts":
        share = widths[arguments["ids"]["value"]] / arguments["experts"]
        return [(arguments["up"], share), (arguments["down"], share)]
    if node["op"] == "fused_moe":
        share = arguments["top_k"] / widths[arguments["router_logits"]["value"]]
        return [(arguments["gate_up"], share), (arguments["down"], share)]
    return [(arguments["weight"], 1)] if node["op"] == "linear" else []
