"""Rules for tensors that get an axis of tokens from a size: positions, and repeated constants."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from aotpack.builder.capture.layout import MIXES_TOKENS, Layout, Result, same_in_each_row
from aotpack.builder.capture.rules import moves, pointwise, runs
from aotpack.builder.capture.sized import Size, Sized, in_example
from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import Graph
from aotpack.builder.weights import Weight

aten = torch.ops.aten

# Each op's number, or None where that is its last argument.
_NEW = {aten.new_zeros: 0, aten.new_empty: 0, aten.new_ones: 1, aten.new_full: None}
_FILLS = {aten.zeros: 0, aten.empty: 0, aten.ones: 1, aten.full: None, **_NEW}


def makes_constant(op: Any) -> bool:
    """Whether it reads only the type of its operand."""
    return getattr(op, "overloadpacket", None) in _NEW


def made(graph: Graph, inputs: Mapping[str, Layout], sized: Sized) -> Layout | Weight:
    op: Any = sized.node.target
    packet, example = getattr(op, "overloadpacket", None), sized.example
    shape = tuple(map(in_example, example.shape))
    args, kwargs = tree_map_only(Size, Size.in_example, (sized.args, sized.kwargs))
    if packet in _FILLS and not (_FILLS[packet] is None and isinstance(sized.args[-1], Size)):
        value: Any = args[-1] if _FILLS[packet] is None else _FILLS[packet]
        if all(isinstance(size, int) for size in example.shape):
            return Weight.of(repr(value), torch.full(shape, value, dtype=example.dtype))
        constant, sources = (
            pointwise.scalar(float(torch.tensor(value).to(example.dtype))),
            torch.zeros(shape, dtype=torch.int64),
        )
    elif op is aten.arange.default or (op is aten.arange.start and sized.args[0] == args[0]):
        positions = _positions(graph, inputs, shape[0])
        is_shifted = op is aten.arange.start and args[0] != 0
        return pointwise.apply(graph, "add", positions, args[0]) if is_shifted else positions
    elif packet is aten.slice and _is_start_of_table(*sized.args):
        table = args[0].reshaped(args[0].shape[args[1] :])
        positions = _positions(graph, inputs, shape[args[1]])
        return runs.look_up(graph, Result(shape, example.dtype), table, positions)
    elif moves.moves_elements(op) and isinstance(constant := args[0], Weight):
        numbers = torch.arange(torch.Size(constant.shape).numel()).view(constant.shape)
        sources = op(numbers, *args[1:], **kwargs)
    else:
        raise UnsupportedModelError("its result depends on how many tokens there are")
    return _repeated(graph, inputs, constant, sources, example.shape)


def _is_start_of_table(x: Any, dim: int, start: Any = 0, end: Any = None, step: int = 1) -> bool:
    """Whether the slice is `table[:tokens]`, perhaps behind a batch axis."""
    is_table = isinstance(x, Weight) and dim >= 0 and set(x.shape[:dim]) <= {1}
    return is_table and not start and isinstance(end, Size) and step == 1


def _positions(graph: Graph, inputs: Mapping[str, Layout], count: int) -> Layout:
    """LongRoPE has two axes, of which one is zero. A picture's patches have no one position."""
    positions = inputs.get("positions")
    if (
        "token_ids" not in inputs
        or not positions
        or positions.rows != count
        or positions.shape[1] > 2
    ):
        raise UnsupportedModelError("it counts something other than the tokens of a text")
    return runs.reduce("sum", graph, Result((count,), torch.int64), positions, [1])


def _repeated(
    graph: Graph, inputs: Mapping[str, Layout], constant: Weight, sources: Any, shape: Any
) -> Layout:
    """`sources` says which of the constant's numbers each element is."""
    axes = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    count = sources.shape[axes[0]] if len(axes) == 1 else None
    like = next((x for x in inputs.values() if x.rows == count), None)
    if not like or not count:
        raise UnsupportedModelError(MIXES_TOKENS)
    by_token = sources.movedim(axes[0], 0)
    indices = torch.arange(sources.numel()).view(by_token.shape).movedim(0, axes[0])
    row = same_in_each_row(sources, Layout(like.node, count, indices))
    numbers = Weight(constant.name, (len(row),), lambda: constant.values().flatten()[row])
    filled = pointwise.for_each_row(graph, numbers, like.viewed(like.indices[:, :1]))
    return Layout(filled.node, count, indices)
