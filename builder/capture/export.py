"""Runs torch.export over a substituted model, with every input's row count left open."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from aotpack.builder.capture import step_inputs
from aotpack.builder.capture.flatten import flatten
from aotpack.builder.capture.substitute import substituted
from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import Graph, Value
from aotpack.builder.passes.dump import dump_graph, dump_text
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.skeleton import SUPPORTED

Call = Callable[[nn.Module, Mapping[str, Tensor]], Sequence[Tensor]]

# One for each named size. They differ, and exceed 1, so that no axis can pass for another.
_EXAMPLE_SIZES = (7, 11, 13, 17, 19, 23, 29, 31, 37)


class _Program(nn.Module):
    def __init__(self, model: nn.Module, call: Call, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self._call, self._names = model, call, names

    def forward(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        inputs = dict(zip(self._names, tensors, strict=True))
        with step_inputs.tracing(inputs):
            try:
                return self._call(self.model, inputs)
            except GuardOnDataDependentSymNode as error:  # for which torch would print its graph
                reason = "its Python code branches or loops on the values that it computes"
                raise UnsupportedModelError(reason).with_traceback(error.__traceback__) from None


def capture(name: str, checkpoint: Checkpoint, call: Call, inputs: Mapping[str, Value]) -> Graph:
    """The graph of `call(model, inputs)`."""
    names = dict.fromkeys(value.rows.size for value in inputs.values())
    sizes = dict(zip(names, _EXAMPLE_SIZES, strict=False))
    # The model takes its rows for one text, and may hold that to its longest. At just that
    # length a slice of a table is the whole of it, which torch would take for another program.
    longest = {
        value.rows.size: max(value.limit - 1, _EXAMPLE_SIZES[0] + 1)
        for value in inputs.values()
        if value.limit
    }
    dims = {size: Dim(size, min=2, max=longest.get(size)) for size in sizes}
    examples = [_example(value, sizes) for value in inputs.values()]
    shapes = [{0: value.rows.multiple * dims[value.rows.size]} for value in inputs.values()]
    model = checkpoint.skeleton
    # Any error here is of the model's own code, on tensors that have no data.
    with _refusing(model, Exception), substituted(model), torch.no_grad():
        program = torch.export.export(
            _Program(model, call, list(inputs)), (examples,), dynamic_shapes=(shapes,)
        )
    dump_text(f"{name}-export.txt", lambda: str(program))
    with _refusing(model, UnsupportedModelError):
        graph = flatten(
            program, inputs, sizes, lambda n: checkpoint.weight(n.removeprefix("model."))
        )
    dump_graph(name, "flatten", graph)
    return graph


@contextmanager
def _refusing(model: nn.Module, errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise refusal(model, _explain(error, model)) from error


def refusal(model: Any, reason: str) -> UnsupportedModelError:
    kind = model.config.model_type
    return UnsupportedModelError(f"cannot compile model_type {kind!r}: {reason}. {SUPPORTED}")


def _example(value: Value, sizes: Mapping[str, int]) -> Tensor:
    rows = sizes[value.rows.size] * value.rows.multiple
    dtype = torch.int32 if value.dtype == "int32" else torch.float32
    return torch.zeros(rows, value.width or 1, dtype=dtype)


def _reason(error: Exception) -> str:
    message = str(error).strip().partition("\n")[0].rstrip(".")
    if isinstance(error, UnsupportedModelError):
        return message
    if "Constraints violated" in message:
        return "it loops over its tokens, or cuts them into chunks, in a way that no op stands for"
    return f"its code cannot run on a step of any number of tokens. Torch says: {message}"


def _explain(error: Exception, model: nn.Module) -> str:
    reason = _reason(error)
    paths = {module: path for path, module in model.named_modules() if path}
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_locals.get("self")
        if isinstance(module, nn.Module) and module in paths:
            return f"layer {paths[module]} ({type(module).__name__}): {reason}"
    return reason
