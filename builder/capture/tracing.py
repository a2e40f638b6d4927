"""Traces a small PyTorch function into the ops that torch.export would give."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import TreeSpec, tree_flatten

from aotpack.builder.capture.sized import in_example


class _Example(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def trace(
    function: Callable[..., Any], examples: Any, lowered: bool
) -> tuple[fx.GraphModule, TreeSpec]:
    """`examples` is args and kwargs. The graph takes their tensors, and gives a flat list, whose
    structure comes with it. If `lowered`, torch first opens the ops that it makes of others."""
    leaves, structure = tree_flatten(examples)
    return _traced(function, lowered, structure, *map(_described, leaves))


def _described(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return _Example(tuple(map(in_example, leaf.shape)), leaf.dtype)
    return leaf


@lru_cache(maxsize=256, typed=True)  # every layer asks for the same few
def _traced(
    function: Callable[..., Any], lowered: bool, structure: TreeSpec, *leaves: Any
) -> tuple[fx.GraphModule, TreeSpec]:
    structures = []

    def call(*tensors: Tensor) -> list[Any]:
        given = iter(tensors)
        args, kwargs = structure.unflatten(
            [next(given) if isinstance(leaf, _Example) else leaf for leaf in leaves]
        )
        results, result_structure = tree_flatten(function(*args, **kwargs))
        structures.append(result_structure)
        return results

    with FakeTensorMode(allow_non_fake_inputs=True):
        tensors = [torch.empty(x.shape, dtype=x.dtype) for x in leaves if isinstance(x, _Example)]
    return make_fx(call, tracing_mode="fake", pre_dispatch=not lowered)(*tensors), structures[0]
