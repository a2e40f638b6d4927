"""Writes each stage of a build into a folder, for `aotpack build --dump`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from pathlib import Path
from typing import Any

from torch import fx

from aotpack.builder.errors import BuildError
from aotpack.builder.graph import Graph, op_name, value_of, weight_of

_destination: ContextVar[tuple[Path, Iterator[int]] | None] = ContextVar("dump", default=None)


@contextmanager
def dumping(folder: str | os.PathLike[str] | None) -> Iterator[None]:
    """Within the block, files go into `folder`, numbered in order. With None they go nowhere."""
    if folder is not None and Path(folder).is_dir() and any(Path(folder).iterdir()):
        raise BuildError(f"cannot dump into {Path(folder)}: it is not empty")
    token = _destination.set(None if folder is None else (Path(folder), count(1)))
    try:
        yield
    finally:
        _destination.reset(token)


def dump_text(name: str, text: Callable[[], str]) -> None:
    if destination := _destination.get():
        folder, numbers = destination
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{next(numbers):03}-{name}").write_text(text(), encoding="utf-8")
        except OSError as error:
            raise BuildError(f"cannot dump into {folder}: {error}") from None


def dump_graph(program: str, stage: str, graph: Graph) -> None:
    dump_text(f"{program}-{stage}.txt", lambda: _graph_text(graph))


def run_passes(program: str, graph: Graph, *passes: Callable[[Graph], None]) -> None:
    for run in passes:
        run(graph)
        graph.prune()
        dump_graph(program, getattr(run, "func", run).__name__, graph)


def _graph_text(graph: Graph) -> str:
    lines = [f"input {_declared(node)}" for node in graph.inputs]
    lines += (f"{_declared(node)} = {op_name(node)}{_text(node.kwargs)}" for node in graph.calls())
    return "\n".join([*lines, f"return {graph.outputs}", ""])


def _declared(node: fx.Node) -> str:
    value = value_of(node)
    rows = f"{value.rows.multiple}*{value.rows.size}".removeprefix("1*")
    return f"{node.name}: {value.dtype}[{rows}, {value.width or '?'}]"


def _text(argument: Any) -> str:
    if isinstance(argument, Mapping):
        return f"({', '.join(f'{key}={_text(x)}' for key, x in argument.items())})"
    if isinstance(argument, fx.Node) and argument.op == "get_attr":
        weight = weight_of(argument)
        return f"<{weight.name} {getattr(weight, 'format', 'f32')}{list(weight.shape)}>"
    return repr(argument)
