"""Activations, and the sums and products around them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from aotpack.builder.ops.declaration import custom_op, decomposes, like_first
from aotpack.builder.ops.primitives import pointwise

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


decomposes(add)(lambda x, other: pointwise("add", x, other))
decomposes(mul)(lambda x, other: pointwise("mul", x, other))


@custom_op(row_wise=True, span=1, fake=like_first)
def activation(x: Tensor, kind: str) -> Tensor:
    return ACTIVATIONS[kind](x)


@decomposes(activation)
def _(x: Tensor, kind: str) -> Tensor:
    def sigmoid(y: Tensor) -> Tensor:
        return 1 / (1 + (-y).exp())

    formulas: dict[str, Callable[[], Tensor]] = {
        "silu": lambda: x * sigmoid(x),
        "gelu": lambda: x * (1 + (x * 0.5**0.5).erf()) / 2,
        "gelu_tanh": lambda: x * sigmoid((8 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)),
        "quick_gelu": lambda: x * sigmoid(1.702 * x),
        "relu": lambda: x.clamp(min=0),
        "sigmoid": lambda: sigmoid(x),
        "tanh": lambda: pointwise("tanh", x),
    }
    return formulas[kind]()


@custom_op(row_wise=True, span=1, captures=torch.ops.aten.softplus.default, plain=True)
def softplus(x: Tensor) -> Tensor:
    return x.clamp(min=0) + (-x.abs()).exp().log1p()


@custom_op(row_wise=True, span=1, plain=True)
def clamp(x: Tensor, low: float, high: float) -> Tensor:
    return x.clamp(low, high)


@custom_op(row_wise=True, any_float=True)
def gated_activation(x: Tensor, kind: str) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return ACTIVATIONS[kind](gate) * up


@decomposes(gated_activation, into=("columns", "activation", "mul"))
def _(x: Tensor, kind: str) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return activation(gate, kind) * up
