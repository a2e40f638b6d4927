"""Folds ops on weights into weights, which are computed only when they are read."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from aotpack.builder.weights import Weight

aten = torch.ops.aten

# These keep the order of the elements, so that the result is still the model's own parameter.
_RESHAPES = {aten.view, aten.reshape, aten.flatten, aten.contiguous, aten.to, aten.detach}


def fold(op: Callable[..., Any], args: Any, kwargs: Any, name: str, result: Any) -> Any:
    """`result` is an example of what the op gives: a tensor, or a list of them."""

    def compute() -> Any:
        values, options = tree_map_only(Weight, _read, (args, kwargs))
        return op(*values, **options)

    if not isinstance(result, Tensor):
        return [
            Weight(f"{name}.{i}", tuple(part.shape), lambda i=i: compute()[i])  # type: ignore[misc]
            for i, part in enumerate(result)
        ]
    shape = tuple(result.shape)
    if getattr(op, "overloadpacket", None) in _RESHAPES and result.dtype == torch.float32:
        source: Weight = args[0]
        return replace(source, shape=shape, read=lambda: source.read().reshape(shape))
    sources = [leaf.name for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Weight)]
    return Weight(f"{name}({', '.join(sources)})", shape, compute)


def _read(weight: Weight) -> Tensor:
    tensor = weight.read()
    return tensor.float() if tensor.is_floating_point() else tensor
