"""The calls into native/columns.c, for the ops that move, reduce and rank a row's columns."""

from collections.abc import Callable

from torch.fx import Node

from aotpack.builder.graph import width_of
from aotpack.targets.cpu.build.emitter import Emitter, Place, row_length


def copy(c: Emitter, x: Node, out: Place, rows: str) -> None:
    c.call("copy_columns", "CopyColumns", rows=rows, width=row_length(x), out=out, x=c.view(x))


def _take_columns(c: Emitter, node: Node, x: Node, sources: list[int]) -> None:
    columns = range(width_of(x))
    picked = [columns[source] for source in sources]  # so none is negative, or out of range
    if picked == list(columns[picked[0] : picked[0] + len(picked)]):
        c.alias(node, c.view(x).shifted(picked[0]))
        return
    table = f"(const int32_t *)(f->weights + {c.weights.indices(picked)})"
    c.launch(node, "take_columns", "TakeColumns", width=len(picked), x=c.view(x), sources=table)


def _join_columns(c: Emitter, node: Node, x: Node, other: Node) -> None:
    out = c.result(node)
    copy(c, x, out, c.rows(node))
    copy(c, other, out.shifted(row_length(x)), c.rows(node))


def _reduce_runs(c: Emitter, node: Node, x: Node, run: int, kind: str) -> None:
    reduction = {"sum": "REDUCE_SUM", "max": "REDUCE_MAX"}[kind]
    c.launch(node, "reduce_runs", "ReduceRuns", runs=width_of(node), run=run, x=x, kind=reduction)


def _top_k(c: Emitter, node: Node, x: Node, run: int, count: int) -> None:
    c.launch(node, "top_k", "TopK", runs=width_of(x) // run, run=run, count=min(count, run), x=x)


def _gather_runs(c: Emitter, node: Node, x: Node, indices: Node, run: int) -> None:
    sizes = {"runs": row_length(x) // run, "run": run, "count": width_of(indices)}
    c.launch(node, "gather_runs", "GatherRuns", **sizes, x=c.view(x), indices=indices)


LOWERINGS: dict[str, Callable[..., None]] = {
    "columns": lambda c, node, x, start, end: c.alias(node, c.view(x).shifted(start)),
    "take_columns": _take_columns,
    "join_columns": _join_columns,
    "reduce_runs": _reduce_runs,
    "top_k": _top_k,
    "gather_runs": _gather_runs,
}
