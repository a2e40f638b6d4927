"""The ops of layers that keep a state of fixed size for each request, in place of a cache.

Request i owns rows query_starts[i] to query_starts[i + 1], and slot state_slots[i] of `state`. It
starts from zeros when those rows are all of its context_lengths[i] tokens. A target lays out a slot
as it likes; here `state` is [layers, slots, floats], and `layer` counts the calls of these ops.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from aotpack.builder.ops.activations import ACTIVATIONS, add, clamp, mul
from aotpack.builder.ops.declaration import OPS, custom_op, decomposes, like_first

NORM_EPSILON = 1e-6  # of gated_delta's queries and keys


def _conv_state(taps: Tensor, **_: Any) -> tuple[int, ...]:
    """The rows before a request's next one."""
    return len(taps) - 1, taps.shape[1]


def _ssd_state(x: Tensor, steps: Tensor, key_dim: int, **_: Any) -> tuple[int, ...]:
    return steps.shape[1], key_dim, x.shape[1] // steps.shape[1]


def _delta_state(v: Tensor, beta: Tensor, key_dim: int, **_: Any) -> tuple[int, ...]:
    return beta.shape[1], key_dim, v.shape[1] // beta.shape[1]


@custom_op(state_shape=_conv_state, mutates=("state",), fake=like_first)
def causal_conv1d(
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    state: Tensor,
    query_starts: Tensor,
    context_lengths: Tensor,
    state_slots: Tensor,
    layer: int,
    kind: str | None,
) -> Tensor:
    """Convolves each column over its last rows, and applies the activation `kind`.

    `taps` is [kernel size, width], and its last row is for the token itself.
    """
    results, shape = [], _conv_state(taps)
    for rows, kept in _requests(state[layer], shape, query_starts, context_lengths, state_slots):
        seen = torch.cat([kept.to(x.dtype), x[rows]])
        results.append((seen.unfold(0, len(taps), 1) * taps.T).sum(dim=-1))
        kept.copy_(seen[len(seen) - len(kept) :].detach())
    convolved = torch.cat(results) if bias is None else torch.cat(results) + bias
    return ACTIVATIONS[kind](convolved) if kind else convolved


@custom_op(state_shape=_ssd_state, mutates=("state",), fake=like_first)
def ssd_recurrence(
    x: Tensor,
    steps: Tensor,
    keys: Tensor,
    queries: Tensor,
    rates: Tensor,
    state: Tensor,
    query_starts: Tensor,
    context_lengths: Tensor,
    state_slots: Tensor,
    layer: int,
    key_dim: int,
) -> Tensor:
    """Mamba2's recurrence. For each head, with S of [key_dim, head width]:

        S = exp(step * rate) * S + outer(key, step * x)
        result = query @ S

    `steps` has a column for each head, and `rates` a number. Runs of heads share their keys and
    queries, which the paper calls B and C.
    """
    results, shape = [], _ssd_state(x, steps, key_dim)
    x = x.unflatten(1, (len(rates), -1))
    keys, queries = (_for_each_head(each, key_dim, len(rates)) for each in (keys, queries))
    for rows, kept in _requests(state[layer], shape, query_starts, context_lengths, state_slots):
        memory = kept.to(x.dtype, copy=True)
        for row in range(rows.start, rows.stop):
            memory = memory * (steps[row] * rates).exp()[:, None, None]
            memory = memory + keys[row].mT * (steps[row, :, None] * x[row])[:, None]
            results.append(queries[row] @ memory)
        kept.copy_(memory.detach())
    return torch.stack(results).flatten(1)


@custom_op(state_shape=_ssd_state, mutates=("state",), fake=like_first)
def ssd_scan(
    x: Tensor,
    steps: Tensor,
    keys: Tensor,
    queries: Tensor,
    rates: Tensor,
    skip: Tensor,
    state: Tensor,
    query_starts: Tensor,
    context_lengths: Tensor,
    state_slots: Tensor,
    layer: int,
    key_dim: int,
    min_step: float,
    max_step: float,
) -> Tensor:
    """Mamba2's scan: `ssd_recurrence` with its steps clamped, plus `skip` times each head of x."""
    slots = (state, query_starts, context_lengths, state_slots, layer)
    steps, recur = steps.clamp(min_step, max_step), OPS["ssd_recurrence"].body
    result: Tensor = recur(x, steps, keys, queries, rates, *slots, key_dim)
    return result + x * skip.repeat_interleave(x.shape[1] // len(skip))


@decomposes(ssd_scan, into=("ssd_recurrence", "clamp", "add", "mul"))
def _(x: Tensor, steps: Tensor, skip: Tensor, min_step: float, max_step: float, **rest: Any) -> Any:
    result = ssd_recurrence(x, clamp(steps, min_step, max_step), **rest)
    return add(result, mul(x, skip.repeat_interleave(x.shape[1] // len(skip))))


@custom_op(rows_from="v", state_shape=_delta_state, mutates=("state",), fake=like_first)
def gated_delta(
    v: Tensor,
    q: Tensor,
    k: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    query_starts: Tensor,
    context_lengths: Tensor,
    state_slots: Tensor,
    layer: int,
    key_dim: int,
) -> Tensor:
    """The gated delta rule. For each head, with q and k of length 1 and S of [key_dim, head width]:

        S = exp(log_decay) * S
        S = S + outer(k, beta * (v - k @ S))
        result = q @ S / sqrt(key_dim)

    `log_decay` and `beta` have a column for each head. Runs of heads share q and k.
    """
    results, heads, shape = [], beta.shape[1], _delta_state(v, beta, key_dim)
    v = v.unflatten(1, (heads, 1, -1))
    q, k = (_for_each_head(each, key_dim, heads) for each in (q, k))
    q, k = (x * (x.square().sum(dim=-1, keepdim=True) + NORM_EPSILON).rsqrt() for x in (q, k))
    for rows, kept in _requests(state[layer], shape, query_starts, context_lengths, state_slots):
        memory = kept.to(v.dtype, copy=True)
        for row in range(rows.start, rows.stop):
            memory = memory * log_decay[row].exp()[:, None, None]
            memory = memory + k[row].mT * (beta[row, :, None, None] * (v[row] - k[row] @ memory))
            results.append(q[row] @ memory / key_dim**0.5)
        kept.copy_(memory.detach())
    return torch.stack(results).flatten(1)


def _requests(
    slots: Tensor,
    shape: tuple[int, ...],
    query_starts: Tensor,
    context_lengths: Tensor,
    state_slots: Tensor,
) -> Iterator[tuple[slice, Tensor]]:
    """Each one's rows, and a view of its state."""
    for index, (start, end) in enumerate(pairwise(query_starts[:, 0].tolist())):
        kept = slots[int(state_slots[index]), : math.prod(shape)].view(shape)
        yield slice(start, end), kept.zero_() if context_lengths[index] == end - start else kept


def _for_each_head(x: Tensor, width: int, heads: int) -> Tensor:
    """[rows, heads, 1, width], of an x that has `width` columns for each run of heads."""
    groups: Tensor = x.unflatten(1, (-1, 1, width))
    return groups.repeat_interleave(heads // groups.shape[1], dim=1)
