"""Ops that move rows and columns, and compute nothing."""

import torch
from torch import Tensor

from aotpack.builder.ops.declaration import custom_op, decomposes
from aotpack.builder.ops.primitives import take_columns


@custom_op(row_wise=True, any_float=True)
def columns(x: Tensor, start: int, end: int) -> Tensor:
    return x[:, start:end].clone()


decomposes(columns)(lambda x, start, end: take_columns(x, list(range(start, end))))


@custom_op(rows_from="indices", any_float=True)
def select_rows(x: Tensor, indices: Tensor) -> Tensor:
    return x.index_select(0, indices[:, 0])


@custom_op(plain=True)
def replace_rows(x: Tensor, source: Tensor, indices: Tensor) -> Tensor:
    """Row i becomes row indices[i] of `source`, unless that index is 0."""
    return torch.where(indices > 0, source.index_select(0, indices[:, 0]), x)


@custom_op()
def regroup(x: Tensor, width: int) -> Tensor:
    """Joins each run of consecutive rows into one row of `width`."""
    return x.reshape(-1, width).clone()
