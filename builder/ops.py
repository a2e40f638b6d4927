"""The closed set of ops in a graph, with recurrent_ops.py. Each one's body is its specification.

Values are matrices of [rows, width], with one row for each token. Indices are [rows, 1].
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef
from torch.nn import functional

NAMESPACE = "aotpack"

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}

# For each op, the argument that has as many rows as the result.
ROWS_FROM: dict[str, str] = {}
# Each op as a plain function, which autograd can follow.
BODIES: dict[str, Callable[..., Tensor]] = {}


def custom_op(
    rows_from: str = "x", mutates: tuple[str, ...] = (), fake: Callable[..., Tensor] | None = None
) -> Callable[[Callable[..., Tensor]], CustomOpDef]:
    """`fake` gives the result's shape, where the body cannot run on tensors with no data."""

    def define(body: Callable[..., Tensor]) -> CustomOpDef:
        op = torch.library.custom_op(f"{NAMESPACE}::{body.__name__}", body, mutates_args=mutates)
        op.register_fake(fake or body)
        ROWS_FROM[body.__name__], BODIES[body.__name__] = rows_from, body
        return op

    return define


def like_first(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty(x.shape)


@custom_op(rows_from="ids")
def embedding(ids: Tensor, weight: Tensor) -> Tensor:
    return functional.embedding(ids[:, 0], weight)


@custom_op(rows_from="ids")
def embedding_bag(ids: Tensor, shares: Tensor, table: Tensor) -> Tensor:
    """Each row blends several rows of a float32 table, as when positions are interpolated."""
    return (functional.embedding(ids, table) * shares[:, :, None]).sum(dim=1)


@custom_op()
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight, bias)


@custom_op()
def patch_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A convolution whose stride is its kernel. A row is one patch, flat like a row of weights."""
    return functional.linear(x, weight, bias)


@custom_op(fake=like_first)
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


@custom_op(fake=like_first)
def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Normalizes each run of as many columns as there are weights, such as a head's."""
    runs = x.unflatten(-1, (-1, len(weight)))
    return functional.rms_norm(runs, weight.shape, weight, epsilon).flatten(-2)


@custom_op(fake=like_first)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    runs = x.unflatten(-1, (-1, len(weight)))
    return functional.layer_norm(runs, weight.shape, weight, bias, epsilon).flatten(-2)


@custom_op(fake=like_first)
def activation(x: Tensor, kind: str) -> Tensor:
    return ACTIVATIONS[kind](x)


@custom_op()
def gated_activation(x: Tensor, kind: str) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return ACTIVATIONS[kind](gate) * up


@custom_op()
def add(x: Tensor, other: Tensor) -> Tensor:
    """`other` has the shape of x, or is a constant vector as long as a row."""
    return x + other


@custom_op()
def mul(x: Tensor, other: Tensor) -> Tensor:
    return x * other


@custom_op()
def columns(x: Tensor, start: int, end: int) -> Tensor:
    return x[:, start:end].clone()


@custom_op(rows_from="indices")
def select_rows(x: Tensor, indices: Tensor) -> Tensor:
    return x.index_select(0, indices[:, 0])


@custom_op()
def replace_rows(x: Tensor, source: Tensor, indices: Tensor) -> Tensor:
    """Row i becomes row indices[i] of `source`, unless that index is 0."""
    return torch.where(indices > 0, source.index_select(0, indices[:, 0]), x)


@custom_op()
def regroup(x: Tensor, width: int) -> Tensor:
    """Joins each run of consecutive rows into one row of `width`."""
    return x.reshape(-1, width).clone()


@custom_op(rows_from="positions")
def rotary_table(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    """Each pair's cosine, and then each pair's sine.

    `positions` is [rows, axes] and `frequencies` [axes, pairs]: zero where a pair ignores an axis.
    """
    angles = (positions[:, :, None].float() * frequencies).sum(dim=1)
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale


@custom_op(fake=like_first)
def apply_rotary_emb(x: Tensor, table: Tensor, head_dim: int) -> Tensor:
    """Turns columns i and i + pairs of each head. Columns past 2 * pairs stay as they are."""
    cos, sin = table[:, None].chunk(2, dim=-1)
    pairs = cos.shape[-1]
    heads = x.unflatten(-1, (-1, head_dim))
    first, second, rest = heads.split([pairs, pairs, head_dim - 2 * pairs], dim=-1)
    turned = [first * cos - second * sin, second * cos + first * sin, rest]
    return torch.cat(turned, dim=-1).flatten(1)


@custom_op(rows_from="q", mutates=("cache",), fake=like_first)
def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    query_starts: Tensor,
    context_lengths: Tensor,
    block_table: Tensor,
    layer: int,
    head_dim: int,
    scale: float,
    window: int,
    softcap: float,
) -> Tensor:
    """Adds k and v to the cache, and attends causally within each request.

    Request i owns rows query_starts[i] to query_starts[i + 1], which are the last of its
    context_lengths[i] tokens. A token sees itself and the `window` - 1 before it, or all before
    it if `window` is 0. A target lays out its cache as it likes; here it is
    [layers, 2, blocks, block size, width of k].
    """
    block_size = cache.shape[3]
    keys, values = cache[layer].flatten(1, 2)[..., : k.shape[1]]
    starts = query_starts[:, 0].tolist()
    results = []
    for index, length in enumerate(context_lengths[:, 0].tolist()):
        rows = slice(starts[index], starts[index + 1])
        seen = torch.arange(length)
        new = seen[length - (rows.stop - rows.start) :]
        slots = block_table[index, seen // block_size] * block_size + seen % block_size
        keys[slots[new]], values[slots[new]] = k[rows].to(cache.dtype), v[rows].to(cache.dtype)
        distance = new[:, None] - seen
        visible = (distance >= 0) & (distance < (window or length))
        results.append(
            _attend(q[rows], keys[slots], values[slots], head_dim, scale, visible, softcap)
        )
    return torch.cat(results)


@custom_op(rows_from="q", fake=like_first)
def mm_encoder_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, head_dim: int, scale: float
) -> Tensor:
    """Rows cu_seqlens[i] to cu_seqlens[i + 1] all see each other. Nothing is cached."""
    parts = (x.split(cu_seqlens[:, 0].diff().tolist()) for x in (q, k, v))
    everything = torch.tensor(True)
    return torch.cat(
        [_attend(q, k, v, head_dim, scale, everything, 0) for q, k, v in zip(*parts, strict=True)]
    )


def _attend(
    q: Tensor, k: Tensor, v: Tensor, head_dim: int, scale: float, visible: Tensor, softcap: float
) -> Tensor:
    q, k, v = (x.float().unflatten(1, (-1, head_dim)).transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(x), dim=0) for x in (k, v))
    scores = q @ k.mT * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    weights = scores.masked_fill(~visible, -torch.inf).softmax(dim=-1)
    return (weights @ v).transpose(0, 1).flatten(1)
