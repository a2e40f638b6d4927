"""Activations, and the sums and products around them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from aotpack.builder.ops.declaration import custom_op, decomposes, like_first
from aotpack.builder.ops.indexing import columns

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


@custom_op(row_wise=True, commutative=True)
def add(x: Tensor, other: Tensor) -> Tensor:
    """`other` has the shape of x, or is a constant vector as long as a row."""
    return x + other.reshape(-1, x.shape[1])


@custom_op(row_wise=True, commutative=True)
def mul(x: Tensor, other: Tensor) -> Tensor:
    return x * other.reshape(-1, x.shape[1])


@custom_op(row_wise=True, span=1, fake=like_first)
def activation(x: Tensor, kind: str) -> Tensor:
    return ACTIVATIONS[kind](x)


@custom_op(row_wise=True, span=1, captures=torch.ops.aten.softplus.default, fake=like_first)
def softplus(x: Tensor) -> Tensor:
    return functional.softplus(x)


@custom_op(row_wise=True, span=1)
def clamp(x: Tensor, low: float, high: float) -> Tensor:
    return x.clamp(low, high)


@custom_op(row_wise=True, any_float=True)
def gated_activation(x: Tensor, kind: str) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return ACTIVATIONS[kind](gate) * up


@decomposes(gated_activation)
def _(x: Tensor, kind: str) -> Any:
    half = x.shape[1] // 2
    return mul(activation(columns(x, 0, half), kind), columns(x, half, 2 * half))
