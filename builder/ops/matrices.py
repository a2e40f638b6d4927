"""Ops that read a matrix of weights."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from aotpack.builder.ops.declaration import custom_op, decomposes
from aotpack.builder.ops.primitives import gather_runs, take_columns, to_float

LINEARS = ("linear", "patch_conv")


@custom_op(rows_from="ids", matrices=("weight",))
def embedding(ids: Tensor, weight: Tensor) -> Tensor:
    return functional.embedding(ids[:, 0], weight)


decomposes(embedding)(
    lambda ids, weight: gather_runs(weight.flatten(), to_float(ids), weight.shape[1])
)


@custom_op(rows_from="ids", plain=True)
def embedding_bag(ids: Tensor, shares: Tensor, table: Tensor) -> Tensor:
    """Each row blends several rows of a float32 table, as when positions are interpolated."""
    return (functional.embedding(ids, table) * shares[:, :, None]).sum(dim=1)


@custom_op(row_wise=True, any_float=True, matrices=("weight",))
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight, bias)


@custom_op(row_wise=True, matrices=("weight",))
def patch_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A convolution whose stride is its kernel. A row is one patch, flat like a row of weights."""
    return functional.linear(x, weight, bias)


@decomposes(patch_conv, into=("linear",))
def _(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return linear(x, weight, bias)


@decomposes(take_columns, into=("linear",))
def _(x: Tensor, sources: list[int]) -> Any:
    """For a target with no primitives, which still takes a model that only spreads a gate."""
    return linear(x, (torch.tensor(sources)[:, None] == torch.arange(x.shape[1])).float(), None)
