"""Mixtures of experts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from aotpack.builder.ops.activations import ACTIVATIONS
from aotpack.builder.ops.declaration import OPS, PRIMITIVES, custom_op, decomposes, like_first
from aotpack.builder.ops.indexing import columns
from aotpack.builder.ops.primitives import gather_runs, pointwise, reduce_runs, top_k

EXPERTS = ("routed_experts", "fused_moe")


@custom_op(row_wise=True, matrices=("up", "down"), fake=like_first)
def routed_experts(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    experts: int,
    kind: str,
    form: str,
    limit: float,
    offset: float,
) -> Tensor:
    """Sums, for each row, the results of the experts in `ids` times their `shares`.

    The ids are floats, as `top_k` gives them, and no row has one twice. One that is out of range
    counts as the nearest. The experts' matrices are stacked, and so are their biases: `down` is
    [experts * width, inner], and `up` is [experts * inner, width], or twice as tall if `form` is
    "gated", with each expert's gates first. `expert_activation` is what lies between the two.
    """
    ups, downs = (matrix.unflatten(0, (experts, -1)) for matrix in (up, down))
    chosen, result = ids.long().clamp(0, experts - 1), x.new_zeros(x.shape)

    def product(rows: Tensor, matrices: Tensor, biases: Tensor | None, expert: int) -> Tensor:
        bias = None if biases is None else biases.view(experts, -1)[expert].to(rows.dtype)
        return functional.linear(rows, matrices[expert], bias)

    for expert in chosen.unique().tolist():
        rows, ranks = torch.where(chosen == expert)
        inner = expert_activation(product(x[rows], ups, up_bias, expert), kind, form, limit, offset)
        result[rows] += product(inner, downs, down_bias, expert) * shares[rows, ranks, None]
    return result


@decomposes(routed_experts, into=(*PRIMITIVES, "linear"))
def _(x: Tensor, ids: Tensor, shares: Tensor, experts: int, **op: Any) -> Tensor:
    """Every expert runs on every row, in float32."""

    def product(rows: Tensor, name: str, expert: int) -> Tensor:
        matrix, biases = op[name].unflatten(0, (experts, -1))[expert], op[f"{name}_bias"]
        bias = None if biases is None else biases.view(experts, -1)[expert]
        return functional.linear(rows, matrix, bias)

    results, settings = [], [op[name] for name in ("kind", "form", "limit", "offset")]
    for expert in range(experts):
        result = product(expert_activation(product(x, "up", expert), *settings), "down", expert)
        is_chosen = ids.clamp(0, experts - 1) == expert
        share = shares.where(is_chosen, 0).sum(dim=1, keepdim=True)
        results.append(torch.where(is_chosen.any(dim=1, keepdim=True), result * share, 0))
    return sum(results[1:], results[0])


def expert_activation(x: Tensor, kind: str, form: str, limit: float, offset: float) -> Tensor:
    """`form` is "gated", "plain" or "squared". Only the first has a `limit`, which is 0 for none,
    and an `offset`."""
    if form != "gated":
        activated = ACTIVATIONS[kind](x)
        return activated.square() if form == "squared" else activated
    gate, up = x.chunk(2, dim=-1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return ACTIVATIONS[kind](gate) * (up + offset if offset else up)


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
    shares, ids = router_logits.softmax(dim=-1).topk(top_k)
    if normalize:
        shares = shares / shares.sum(dim=-1, keepdim=True)
    settings = (router_logits.shape[1], kind, "gated", 0.0, 0.0)
    result: Tensor = OPS["routed_experts"].body(
        x, ids, shares, gate_up, None, down, None, *settings
    )
    return result


@decomposes(fused_moe, into=(*PRIMITIVES, "routed_experts"))
def _(x: Tensor, router_logits: Tensor, gate_up: Tensor, down: Tensor, **op: Any) -> Any:
    experts = router_logits.shape[1]
    ids = top_k(router_logits, experts, op["top_k"])
    chosen = gather_runs(router_logits, ids, 1)
    peak = columns(chosen, 0, 1)
    odds = pointwise("exp", pointwise("sub", chosen, peak))
    rivals = odds if op["normalize"] else pointwise("exp", pointwise("sub", router_logits, peak))
    shares = pointwise("div", odds, reduce_runs(rivals, rivals.shape[1], "sum"))
    settings = (experts, op["kind"], "gated", 0.0, 0.0)
    return routed_experts(x, ids, shares, gate_up, None, down, None, *settings)
