"""Caches the latent from which a layer expands its keys and values, and not the heads.

A head's key is some columns that all heads share, and K @ latent. Its value is V @ latent. Since
q . (K @ latent) is (K.T @ q) . latent, the queries can take K, and the results V. Attention is then
over one head, which is the shared columns and the latent.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from aotpack.builder.graph import Graph, arguments_of, matrix_of, op_name, weight_of, width_of
from aotpack.builder.ops import PAGED_ATTENTIONS, internal_op
from aotpack.builder.passes.columns import Column, gathered, origins, take
from aotpack.builder.passes.patterns import Call, rule
from aotpack.builder.weights import Matrix, Weight
from aotpack.targets.cpu.build.attention import MAX_HEAD_DIM
from aotpack.targets.cpu.build.emitter import Emitter


@internal_op()
def linear_by_head(x: Tensor, weight: Tensor, heads: int, start: int) -> Tensor:
    """Each head has its own rows of `weight`, which take its columns from `start` on."""
    parts = x.unflatten(1, (heads, -1))[:, :, start : start + weight.shape[1]]
    return torch.einsum("thi,hoi->tho", parts, weight.unflatten(0, (heads, -1))).flatten(1)


def lower_linear_by_head(
    c: Emitter, node: Node, x: Node, weight: Node, heads: int, start: int
) -> None:
    matrix = c.matrix(weight_of(weight), stacked=heads)
    first = c.struct(
        rows=c.rows(node), out=c.result(node), x=c.view(x).shifted(start), weight=matrix
    )
    c.call(
        "linear_by_head", "LinearByHead", first=first, heads=heads, head_dim=width_of(x) // heads
    )


@rule(Call(*PAGED_ATTENTIONS, v=Call("take_columns", x=Call("linear", name="expand", bias=None))))
def cache_latent(graph: Graph, node: Node, expand: Node) -> Node | None:
    given, latent = arguments_of(node), arguments_of(expand)["x"]
    q, k, head_dim, rotary = given["q"], given["k"], given["head_dim"], _shared_rotary(node)
    if rotary:
        q, k = q.kwargs["x"], k.kwargs["x"]
    heads, keys = width_of(q) // head_dim, _by_head(origins(k), head_dim)
    shared = [column for column in keys[0] if column[0] is not expand]
    start, width = len(shared), len(shared) + width_of(latent)
    is_latent = all(h[:start] == shared and all(x is expand for x, _ in h[start:]) for h in keys)
    is_smaller = len(keys) == heads and start < head_dim and width < width_of(k)
    if not is_latent or not is_smaller or width > MAX_HEAD_DIM:
        return None
    if rotary and width_of(rotary["table"]) > start:
        return None

    key_rows = [[row for _, row in head[start:]] for head in keys]
    for_queries = _stacked(matrix_of(expand), key_rows, transposed=True)
    absorbed = _by_head(origins(_multiplied(graph, q, for_queries, heads, start)), width - start)
    own = _by_head(origins(q), head_dim)
    q = gathered(graph, [c for a, b in zip(own, absorbed, strict=True) for c in a[:start] + b])
    k = gathered(graph, shared + origins(latent))
    if rotary:
        rotary["head_dim"] = width
        q, k = (graph.add_op("apply_rotary_emb", width_of(x), **rotary | {"x": x}) for x in (q, k))
    # Not the keys themselves: their shared columns are larger, and would take a value's precision.
    v = take(graph, latent, [0] * start + list(range(width - start)))
    arguments = given | {"q": q, "k": k, "v": v, "head_dim": width}
    attended = graph.add_op(str(op_name(node)), heads * width, **arguments)

    # A value that is narrower than a key was padded with its last column.
    padded = [[row for _, row in head] for head in _by_head(origins(given["v"]), head_dim)]
    count = max(
        (i + 1 for head in padded for i in range(1, head_dim) if head[i] != head[i - 1]), default=1
    )
    for_results = _stacked(matrix_of(expand), [head[:count] for head in padded], transposed=False)
    places = [h * count + min(i, count - 1) for h in range(heads) for i in range(head_dim)]
    return take(graph, _multiplied(graph, attended, for_results, heads, start), places)


def _shared_rotary(attention: Node) -> dict[str, Any] | None:
    given = arguments_of(attention)
    q, k = (
        {"table": x.kwargs["table"], "head_dim": x.kwargs["head_dim"]}
        if op_name(x) == "apply_rotary_emb"
        else None
        for x in (given["q"], given["k"])
    )
    return q if q and q == k and q["head_dim"] == given["head_dim"] else None


def _by_head(columns: list[Column], head_dim: int) -> list[list[Column]]:
    return [columns[start : start + head_dim] for start in range(0, len(columns), head_dim)]


def _multiplied(graph: Graph, x: Node, weight: Matrix, heads: int, start: int) -> Node:
    return graph.add_op(
        "linear_by_head", weight.shape[0], x=x, weight=weight, heads=heads, start=start
    )


def _stacked(matrix: Matrix, rows: list[list[int]], transposed: bool) -> Matrix:
    """Each head's rows, as they were rounded. Transposed, they would fall into other groups with
    other scales, so they are kept as floats."""

    def read() -> Tensor:
        heads = matrix.values()[torch.tensor(rows)]
        return (heads.mT if transposed else heads).flatten(0, 1)

    sizes = len(rows[0]), matrix.shape[1]
    outputs, inputs = sizes[::-1] if transposed else sizes
    name = f"{matrix.name}.{'keys' if transposed else 'values'}"
    weight = Weight(name, (len(rows) * outputs, inputs), read)
    return Matrix((weight,), "f32" if matrix.format == "f32" else "bf16")
