"""Ops that read a matrix of weights."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from aotpack.builder.ops.declaration import custom_op, decomposes, like_first
from aotpack.builder.ops.pointwise import ACTIVATIONS

LINEARS = ("linear", "patch_conv")


@custom_op(rows_from="ids", matrices=("weight",))
def embedding(ids: Tensor, weight: Tensor) -> Tensor:
    return functional.embedding(ids[:, 0], weight)


@custom_op(rows_from="ids")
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


@decomposes(patch_conv)
def _(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return linear(x, weight, bias)


@custom_op(row_wise=True, matrices=("gate_up", "down"), fake=like_first)
def fused_moe(
    x: Tensor,
    router_logits: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k: int,
    normalize: bool,
    kind: str,
) -> Tensor:
    """Blends each row's `top_k` likeliest experts by their softmax, rescaled if `normalize`.

    The experts' matrices are stacked: `gate_up` is [experts * 2 * inner, width], with each
    expert's gates first, and `down` is [experts * width, inner].
    """
    shares, chosen = router_logits.softmax(dim=-1).topk(top_k)
    if normalize:
        shares = shares / shares.sum(dim=-1, keepdim=True)
    gate_ups, downs = (w.unflatten(0, (router_logits.shape[1], -1)) for w in (gate_up, down))
    result = x.new_zeros(x.shape)
    for expert in chosen.unique().tolist():
        rows, ranks = torch.where(chosen == expert)
        gate, up = (x[rows] @ gate_ups[expert].T).chunk(2, dim=-1)
        result[rows] += (ACTIVATIONS[kind](gate) * up) @ downs[expert].T * shares[rows, ranks, None]
    return result
