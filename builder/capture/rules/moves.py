"""Rules for ops that copy or move elements, and compute nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from aotpack.builder.capture.layout import MIXES_TOKENS, Layout, Result, rearranged
from aotpack.builder.capture.mutations import overwritten
from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import Graph
from aotpack.builder.weights import Weight

aten = torch.ops.aten

# Ops that give the right indices when they are run on indices.
_INDEXABLE = {
    getattr(aten, name)
    for name in (
        *("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"),
        *("expand", "broadcast_to", "repeat", "tile", "flip", "roll", "narrow", "select", "slice"),
        *("transpose", "permute", "movedim", "swapaxes", "t", "mT", "numpy_T", "diagonal"),
        *("split", "split_with_sizes", "chunk", "unbind", "tensor_split", "unfold"),
        *("cat", "concat", "stack"),
    )
}
_COPIES = {aten.contiguous, aten.clone, aten.alias, aten.detach, aten.lift_fresh_copy}
CASTS = {aten.to, aten._to_copy, aten.type_as}


def moves_elements(op: Any) -> bool:
    is_listed = getattr(op, "overloadpacket", None) in _INDEXABLE and op is not aten.view.dtype
    return is_listed or op in (overwritten, aten.repeat_interleave.self_int)


def keeps_values(op: Any, result: Result, source: Any, *options: Any) -> bool:
    """Whether it gives its first operand, as the floats that the graph has for every type."""
    packet = getattr(op, "overloadpacket", None)
    if packet is aten.dropout:
        share, is_training = options
        return not (share and is_training)
    if packet not in CASTS:
        return packet in _COPIES
    is_whole = result.dtype in (torch.int32, torch.int64) and not source.dtype.is_floating_point
    return is_whole or result.dtype in (source.dtype, torch.float32, torch.float64)


def find_rule(op: Any) -> Callable[..., Any] | None:
    def move(graph: Graph, _: Result, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(operand, Weight) for operand in tree_leaves(args)):
            raise UnsupportedModelError(MIXES_TOKENS)  # it has no axis of tokens to match theirs
        if op is aten.roll.default:
            _refuse_roll_of_tokens(*args, **kwargs)
        return rearranged(graph, op, args, kwargs)

    return move if moves_elements(op) else None


def _refuse_roll_of_tokens(x: Layout, shifts: list[int], dims: Sequence[int] = ()) -> None:
    """Tries one place, since a shift by as many tokens as the example has would move none."""
    if not x.row_numbers.roll([1] * len(shifts), tuple(dims)).equal(x.row_numbers):
        raise UnsupportedModelError(MIXES_TOKENS)


def _reshaped(graph: Graph, result: Result, x: Layout, _: Any) -> Layout:
    return x.viewed(x.indices.reshape(result.shape))


RULES: dict[Any, Callable[..., Any]] = dict.fromkeys((aten.view_as, aten.reshape_as), _reshaped)
