"""Rules for ops along one axis of a token's values: reductions, top-k and lookups."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from aotpack.builder.capture.layout import (
    MIXES_TOKENS,
    Layout,
    Result,
    as_floats,
    as_matrix,
    in_runs,
    narrowed,
    same_in_each_row,
)
from aotpack.builder.capture.rules import pointwise
from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import Graph, value_of, width_of
from aotpack.builder.weights import Matrix, Weight

aten = torch.ops.aten


def _along(graph: Graph, x: Layout, dims: Sequence[int]) -> Layout:
    """With those axes as one, which is last and lies in runs."""
    last = tuple(range(-len(dims), 0))
    indices = x.indices.movedim(tuple(dims), last).flatten(-len(dims))
    return in_runs(graph, as_floats(graph, x.viewed(indices)))


def reduce(
    kind: str, graph: Graph, result: Result, x: Layout, dim: Any = None, *_: Any, **options: Any
) -> Layout:
    if options.get("dtype"):
        x = pointwise.cast(graph, result, x)
    x = _along(graph, x, dim or range(len(x.shape)))
    node, run = x.node, x.shape[-1]
    if run > 1:
        node = graph.add_op("reduce_runs", width_of(node) // run, x=node, run=run, kind=kind)
    return Layout(node, x.rows, (x.indices[..., 0] // run).reshape(result.shape))


def _top_k(
    graph: Graph, result: Result, x: Layout, k: int, dim: int = -1, largest: bool = True, *_: Any
) -> Any:
    if not largest:
        return NotImplemented
    runs = _along(graph, x, [dim])
    run = runs.shape[-1]
    node = graph.add_op("top_k", width_of(runs.node) // run * k, x=runs.node, run=run, count=k)
    places = Layout(node, runs.rows, runs.indices[..., :1] // run * k + torch.arange(k))
    values = _gather(graph, result, runs, -1, places)
    return [each.viewed(each.indices.movedim(-1, dim)) for each in (values, places)]


def _gather(graph: Graph, _: Result, x: Any, dim: int, index: Any) -> Any:
    if isinstance(index, Weight):
        return x.viewed(x.indices.gather(dim, index.read()))
    if not isinstance(x, Layout):
        raise UnsupportedModelError(MIXES_TOKENS)
    x = _along(graph, x, [dim])
    index = narrowed(graph, as_floats(graph, index.viewed(index.indices.movedim(dim, -1))))
    if x.shape[:-1] != index.shape[:-1] or (x.row_numbers[..., :1] != index.row_numbers).any():
        raise UnsupportedModelError(MIXES_TOKENS)
    node, starts = index.node, same_in_each_row(x.indices[..., :1] % width_of(x.node), index)
    if starts.any():
        offsets = Weight.of("run_starts", starts.float())
        node = graph.add_op("pointwise", len(starts), function="add", x=node, y=offsets, z=None)
    node = graph.add_op("gather_runs", len(starts), x=x.node, indices=node, run=1)
    return Layout(node, index.rows, index.indices.movedim(-1, dim))


def look_up(graph: Graph, result: Result, table: Weight, ids: Layout) -> Layout:
    """In float32, whatever the weights' format."""
    ids = narrowed(graph, as_floats(graph, ids))
    size = torch.Size(table.shape).numel()
    run = size // table.shape[0]
    node = graph.add_op(
        "gather_runs",
        width_of(ids.node) * run,
        x=table.reshaped((size,)),
        indices=ids.node,
        run=run,
    )
    return Layout(
        node, ids.rows, (ids.indices[..., None] * run + torch.arange(run)).view(result.shape)
    )


def _embedding(graph: Graph, result: Result, weight: Any, ids: Any, *_: Any) -> Layout:
    if isinstance(weight, Layout):
        raise UnsupportedModelError("it computes a table of embeddings from its input")
    if not _is_input(ids):
        return look_up(graph, result, weight.whole() if isinstance(weight, Matrix) else weight, ids)
    ids = _one_in_each_row(graph, ids)
    node = graph.add_op("embedding", result.shape[-1], ids=ids.node, weight=Matrix((weight,)))
    return Layout(node, ids.rows, torch.arange(ids.rows * width_of(node)).view(result.shape))


def _index(graph: Graph, result: Result, x: Any, indices: list[Any]) -> Any:
    if not any(isinstance(index, Layout) for index in indices):
        return x.viewed(aten.index(x.indices, [index and index.read() for index in indices]))
    *whole_axes, chosen = indices
    if isinstance(x, Weight) and not whole_axes:
        if not _is_input(chosen):  # a negative index counts from the end
            apply = partial(pointwise.apply, graph)
            from_end = apply("add", chosen, x.shape[0])
            chosen = apply("where", apply("less", chosen, 0), from_end, chosen)
        return look_up(graph, result, x, chosen)
    if any(whole_axes) or not isinstance(x, Layout) or not _is_input(chosen):
        raise UnsupportedModelError("it picks tokens by indices that it computes")
    x, chosen = as_matrix(graph, x), _one_in_each_row(graph, chosen)
    if x.shape[len(whole_axes) :] != (x.rows, result.shape[-1]):
        raise UnsupportedModelError("it indexes something other than tokens")
    node = graph.add_op("select_rows", result.shape[-1], x=x.node, indices=chosen.node)
    return Layout(node, chosen.rows, torch.arange(chosen.rows * width_of(node)).view(result.shape))


def _index_select(graph: Graph, result: Result, x: Any, dim: int, index: Any) -> Any:
    return _index(graph, result, x, [*[None] * (dim % len(x.shape)), index])


def _is_input(ids: Layout) -> bool:
    is_one_a_row = ids.indices.numel() == ids.rows
    return is_one_a_row and value_of(ids.node).dtype == "int32"


def _one_in_each_row(graph: Graph, ids: Layout) -> Layout:
    return as_matrix(graph, ids.viewed(ids.indices[..., None]))


RULES: dict[Any, Callable[..., Any]] = {
    aten.sum: partial(reduce, "sum"),
    aten.amax: partial(reduce, "max"),
    aten.topk: _top_k,
    aten.gather: _gather,
    aten.embedding: _embedding,
    aten.index: _index,
    aten.index_select: _index_select,
}
