"""Plans a decode step in our own kernels, for the decoders that they cover. See run/decode/."""

from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node

from aotpack.builder.graph import Graph, arguments_of, op_name, span_of, weight_of, width_of
from aotpack.builder.passes.epilogues import EPILOGUES, LINEAR
from aotpack.builder.passes.patterns import Call, Var, rewrite, rule
from aotpack.builder.quantization.formats import FLOAT_FORMATS, FORMAT_BITS
from aotpack.builder.weights import Matrix
from aotpack.targets.cuda.build.emitter import Emitter
from aotpack.targets.cuda.build.matrices import block_size_of, stored_matrix
from aotpack.targets.cuda.run.decode.plan import Kernel, Plan

_COLUMN_MULTIPLE, _PAIR_MULTIPLE = 64, 8
_MOST_NORMALIZED, _MOST_HEAD_DIM = 12288, 256  # what shared memory holds, and what a warp does
_DONE_BY_READERS = ("rms_norm", "columns", "rotary_table", "apply_rotary_emb")


@rule(Call("select_rows", x=Var("x"), indices=Var("indices")))
def _every_row_is_wanted(graph: Graph, node: Node, x: Node, indices: Node) -> Node | None:
    return x if indices.name == "output_rows" else None


@rule(Call("replace_rows", x=Var("x"), indices=Var("indices")))
def _no_row_is_an_image(graph: Graph, node: Node, x: Node, indices: Node) -> Node | None:
    return x if indices.name == "image_rows" else None


@rule(Call("add", x=Var("x"), other=Call("select_rows", x=Var("source"), indices=Var("indices"))))
def _text_gains_no_features(
    graph: Graph, node: Node, x: Node, source: Node, indices: Node
) -> Node | None:
    is_features = (
        op_name(source) == "columns" and arguments_of(source)["x"].name == "image_features"
    )
    return x if is_features and indices.name == "image_rows" else None


_RULES = (_every_row_is_wanted, _no_row_is_an_image, _text_gains_no_features, *EPILOGUES)


def plan_decode(graph: Graph, g: Emitter, overridden: Container[str]) -> Plan | None:
    """`g` has lowered the same graph, whose weights and cache the kernels use."""
    if not g.layers or g.dtype != torch.float16:
        return None
    if any(op_name(node) in overridden for node in graph.calls()):
        return None
    graph = graph.clone()
    rewrite(graph, _RULES)
    graph.prune()
    try:
        kernels = _Planner(graph, g).kernels
    except _NotCovered:
        return None
    read = {name for kernel in kernels for name in kernel["inputs"]}
    weights = {name: place for name, place in g.weights.index().items() if name in read}
    return Plan(kernels=kernels, weights=weights)


class _NotCovered(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NotCovered


def _arguments_if(op: str, node: Node) -> dict[str, Any]:
    _require(op_name(node) == op)
    return arguments_of(node)


def _without_norm(node: Node, span: int) -> tuple[Node, Node | None, float]:
    """What is normalized in runs of `span`, with the weight and epsilon, or else `node` itself."""
    if op_name(node) != "rms_norm":
        return node, None, 0.0
    _require(span_of(node) == span)
    norm = arguments_of(node)
    return norm["x"], norm["weight"], norm["epsilon"]


class _Planner:
    def __init__(self, graph: Graph, g: Emitter) -> None:
        self.kernels: list[Kernel] = []
        self._g, self._outputs = g, graph.outputs
        self._planned: set[Node] = set()
        planners: dict[str | None, Any] = {
            "embedding": self._embedding,
            LINEAR: self._linear,
            "paged_attention": self._attention,
        }
        calls = graph.calls()
        _require(self._outputs == calls[-1:] and op_name(calls[-1]) == LINEAR)
        for node in calls:
            if op_name(node) not in _DONE_BY_READERS:
                _require(op_name(node) in planners)
                planners[op_name(node)](node, **node.kwargs)

    def _embedding(self, node: Node, ids: Node, weight: Node) -> None:
        matrix, constants = self._matrix(weight_of(weight))
        self._add("embedding", node, [_input(ids), *matrix], constants)

    def _linear(self, node: Node, x: Node, weight: Node, residual: Node | None, **op: Any) -> None:
        is_gated = op["gated"]
        _require(op["activation"] == ("silu" if is_gated else None))
        _require(not is_gated or width_of(node) % _COLUMN_MULTIPLE == 0)
        x, norm, epsilon = _without_norm(x, width_of(x))
        _require(not norm or width_of(x) <= _MOST_NORMALIZED)
        matrix, constants = self._matrix(weight_of(weight))
        inputs = [self._result(x), self._vector(norm), *matrix, self._vector(op["bias"])]
        inputs.append(self._result(residual) if residual else None)
        constants |= {
            "OUTPUTS": width_of(node),
            "HAS_NORM": int(bool(norm)),
            "EPSILON": epsilon,
            "IS_GATED": int(is_gated),
            "IS_FLOAT32": int(node in self._outputs),
        }
        self._add("linear", node, inputs, constants)

    def _attention(self, node: Node, q: Node, k: Node, v: Node, head_dim: int, **op: Any) -> None:
        q_rotation, k_rotation = (_arguments_if("apply_rotary_emb", x) for x in (q, k))
        _require(q_rotation["table"] is k_rotation["table"])
        table = _arguments_if("rotary_table", q_rotation["table"])
        frequencies = self._vector(table["frequencies"], torch.float32)
        axes, pairs = weight_of(table["frequencies"]).shape
        _require(q_rotation["head_dim"] == k_rotation["head_dim"] == head_dim <= _MOST_HEAD_DIM)
        _require(pairs % _PAIR_MULTIPLE == head_dim % _PAIR_MULTIPLE == op["softcap"] == 0)
        q, q_norm, epsilon = _without_norm(q_rotation["x"], head_dim)
        k, k_norm, k_epsilon = _without_norm(k_rotation["x"], head_dim)
        _require((bool(q_norm), epsilon) == (bool(k_norm), k_epsilon))
        inputs = [
            self._result(_joined(q, k, v)),
            *(self._vector(norm, torch.float32) for norm in (q_norm, k_norm)),
            _input(table["positions"]),
            frequencies,
            *(f"{part}.{op['layer']}" for part in ("keys", "values")),
            "paging.past_lengths",
            _input(op["block_table"]),
        ]
        constants = {
            "HEADS": width_of(q) // head_dim,
            "KV_HEADS": width_of(k) // head_dim,
            "HEAD_DIM": head_dim,
            "AXES": axes,
            "PAIRS": pairs,
            "ROTARY_SCALE": table["scale"],
            "HAS_NORM": int(bool(q_norm)),
            "EPSILON": epsilon,
            "SCALE": op["scale"],
            "WINDOW": op["window"],
        }
        self._add("attention", node, inputs, constants)

    def _add(
        self, name: str, node: Node, inputs: list[str | None], constants: dict[str, Any]
    ) -> None:
        self._planned.add(node)
        self.kernels.append(
            Kernel(
                name=name,
                constants=constants,
                inputs=inputs,
                result=node.name,
                width=width_of(node),
            )
        )

    def _result(self, node: Node) -> str:
        _require(node in self._planned)
        return node.name

    def _vector(self, node: Node | None, dtype: torch.dtype = torch.float16) -> str | None:
        _require(not node or node.op == "get_attr")
        return self._g.value(node, dtype).name if node else None

    def _matrix(self, matrix: Matrix) -> tuple[list[str | None], dict[str, Any]]:
        _require(matrix.format not in FLOAT_FORMATS and matrix.shape[1] % _COLUMN_MULTIPLE == 0)
        levels, scales, *zero_points = (part.name for part in stored_matrix(self._g, matrix))
        constants = {
            "COLUMNS": matrix.shape[1],
            "BITS": FORMAT_BITS[matrix.format],
            "GROUP": block_size_of(matrix),
            "HAS_ZERO_POINTS": len(zero_points),
        }
        return [levels, scales, zero_points[0] if zero_points else None], constants


def _input(node: Node) -> str:
    _require(node.op == "placeholder")
    return node.name


def _joined(*parts: Node) -> Node:
    """The value whose columns these are, in this order."""
    whole: Node = _arguments_if("columns", parts[0])["x"]
    start = 0
    for part in parts:
        columns = _arguments_if("columns", part)
        _require(columns["x"] is whole and columns["start"] == start)
        start = columns["end"]
    _require(start == width_of(whole))
    return whole
