"""Attention and rotary embeddings."""

import torch
from torch import Tensor

from aotpack.builder.ops.declaration import custom_op, like_first

ATTENTIONS = ("paged_attention", "mm_encoder_attention")


@custom_op(rows_from="positions")
def rotary_table(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    """Each pair's cosine, and then each pair's sine.

    `positions` is [rows, axes] and `frequencies` [axes, pairs]: zero where a pair ignores an axis.
    """
    angles = (positions[:, :, None].float() * frequencies).sum(dim=1)
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale


@custom_op(row_wise=True, span="head_dim", fake=like_first)
def apply_rotary_emb(x: Tensor, table: Tensor, head_dim: int) -> Tensor:
    """Rotates columns i and i + pairs of each head. Columns past 2 * pairs stay as they are."""
    cos, sin = table[:, None].chunk(2, dim=-1)
    pairs = cos.shape[-1]
    heads = x.unflatten(-1, (-1, head_dim))
    first, second, rest = heads.split([pairs, pairs, head_dim - 2 * pairs], dim=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin, rest]
    return torch.cat(rotated, dim=-1).flatten(1)


@custom_op(rows_from="q", mutates=("cache",), any_float=True, fake=like_first)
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
