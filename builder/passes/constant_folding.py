"""Folds ops on weights into weights, which are computed only when they are read."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from aotpack.builder.weights import Matrix, Weight

aten = torch.ops.aten

# These keep the order of the elements, so that the result is still the model's own parameter.
_KEEP_ORDER = {aten.view, aten.reshape, aten.flatten, aten.contiguous, aten.detach}
_CASTS = {aten.to, aten.type_as}
_SWAPS = {aten.t, aten.mT, aten.numpy_T, aten.transpose}


def fold(op: Callable[..., Any], args: Any, kwargs: Any, name: str, result: Any) -> Any:
    """`result` is an example of what the op gives: a tensor, or a list of them."""

    args, kwargs = tree_map_only(Matrix, Matrix.whole, (args, kwargs))

    def compute() -> Any:
        values, options = tree_map_only(Weight, Weight.computable, (args, kwargs))
        return op(*values, **options)

    if not isinstance(result, Tensor):
        return [
            Weight(f"{name}.{i}", tuple(part.shape), lambda i=i: compute()[i])  # type: ignore[misc]
            for i, part in enumerate(result)
        ]
    shape, packet = tuple(result.shape), getattr(op, "overloadpacket", None)
    if packet in _KEEP_ORDER and result.dtype == torch.float32:
        return args[0].reshaped(shape)
    if packet in _CASTS and result.dtype == torch.float32:
        return replace(args[0], read=lambda: _as_floats(args[0].read()))
    if packet in _SWAPS and _swaps_last_axes(op, len(shape), args[1:]):
        return args[0].swapped()
    if packet is aten.index_select and args[1] == 0 and len(shape) == 2:
        return args[0].pick_rows(args[2].read().tolist())
    sources = [leaf.name for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Weight)]
    return Weight(f"{name}({', '.join(sources)})", shape, compute)


def _as_floats(tensor: Tensor) -> Tensor:
    """Stored floats stay narrow until they are computed with."""
    return tensor if tensor.is_floating_point() else tensor.float()


def _swaps_last_axes(op: Callable[..., Any], count: int, axes: Any) -> bool:
    numbered = torch.empty(tuple(range(count)), device="meta")
    return count > 1 and op(numbered, *axes).shape == numbered.mT.shape
