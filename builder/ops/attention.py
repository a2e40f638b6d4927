"""Attention and rotary embeddings."""

from collections.abc import Iterator

import torch
from torch import Tensor

from aotpack.builder.ops.declaration import OPS, custom_op, like_first

PAGED_ATTENTIONS = ("paged_attention", "biased_paged_attention", "two_way_paged_attention")
ENCODER_ATTENTIONS = ("mm_encoder_attention", "biased_encoder_attention")
ATTENTIONS = PAGED_ATTENTIONS + ENCODER_ATTENTIONS


@custom_op(rows_from="positions", plain=True)
def rotary_table(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    """Each pair's cosine, and then each pair's sine.

    `positions` is [rows, axes] and `frequencies` [axes, pairs]: zero where a pair ignores an axis.
    """
    angles = (positions[:, :, None].float() * frequencies).sum(dim=1)
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale


@custom_op(row_wise=True, span="head_dim", fake=like_first, plain=True)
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
    paging = (cache, query_starts, context_lengths, block_table, layer)
    attend = OPS["biased_paged_attention"].body
    result: Tensor = attend(q, k, v, *paging, head_dim, scale, window, softcap, 0, None, None)
    return result


@custom_op(rows_from="q", mutates=("cache",), any_float=True, fake=like_first)
def biased_paged_attention(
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
    chunk: int,
    slopes: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """`paged_attention`, with any of three more things. A vector has a number for each head.

    With `chunk`, a token sees only those whose position // chunk is its own. `slopes` is ALiBi: a
    score, once scaled and capped, loses slope * distance. A sink is the score of one more key,
    whose value is zero.
    """
    paging, results = (cache[layer], query_starts, context_lengths, block_table), []
    for rows, new, keys, values in _cached(k, v, *paging):
        bias = causal_bias(new, len(keys), window, chunk, slopes)
        results.append(_attend(q[rows], keys, values, head_dim, scale, bias, softcap, sinks))
    return torch.cat(results)


@custom_op(
    rows_from="q",
    mutates=("cache",),
    any_float=True,
    fake=like_first,
    refusal_note="by which an image's tokens attend both ways. --language-model-only needs none.",
)
def two_way_paged_attention(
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
    lookahead: Tensor,
) -> Tensor:
    """`paged_attention`, in which row i also sees the lookahead[i] rows after it.

    Those are rows of its own request, and no later row's sight ends before its own does. `window`
    bounds only how far back a row sees.
    """
    paging, results = (cache[layer], query_starts, context_lengths, block_table), []
    for rows, new, keys, values in _cached(k, v, *paging):
        bias = causal_bias(new, len(keys), window, 0, None, lookahead[rows])
        results.append(_attend(q[rows], keys, values, head_dim, scale, bias, softcap, None))
    return torch.cat(results)


@custom_op(rows_from="q", fake=like_first)
def mm_encoder_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, head_dim: int, scale: float
) -> Tensor:
    """Rows cu_seqlens[i] to cu_seqlens[i + 1] all see each other. Nothing is cached."""
    attend = OPS["biased_encoder_attention"].body
    result: Tensor = attend(q, k, v, cu_seqlens, head_dim, scale, 0, None)
    return result


@custom_op(rows_from="q", fake=like_first)
def biased_encoder_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    head_dim: int,
    scale: float,
    window: int,
    bias: Tensor | None,
) -> Tensor:
    """`mm_encoder_attention`, in which a row sees only the `window` - 1 on each side of it, unless
    `window` is 0.

    `bias` is [heads, 2 * reach + 1]. A scaled score gains column reach + key's row - query's row,
    or the nearest that there is.
    """
    results = []
    parts = (x.split(cu_seqlens[:, 0].diff().tolist()) for x in (q, k, v))
    for queries, keys, values in zip(*parts, strict=True):
        added, rows = torch.tensor(0.0), torch.arange(len(keys))
        if bias is not None:
            reach = bias.shape[1] // 2
            added = bias[:, (rows - rows[:, None]).clamp(-reach, reach) + reach]
        if window:
            added = added.where((rows - rows[:, None]).abs() < window, -torch.inf)
        results.append(_attend(queries, keys, values, head_dim, scale, added, 0, None))
    return torch.cat(results)


def causal_bias(
    positions: Tensor,
    length: int,
    window: int,
    chunk: int,
    slopes: Tensor | None,
    lookahead: Tensor | int = 0,
) -> Tensor:
    """What the scores of queries at `positions` gain: [queries, length], or that for each head.

    `lookahead` is [..., queries, 1], and the result gains its first axes.
    """
    seen = torch.arange(length)
    distance = positions[:, None] - seen
    visible = (distance >= -lookahead) & (distance < (window or length))
    if chunk:
        visible &= positions[:, None] // chunk == seen // chunk
    bias = torch.tensor(0.0) if slopes is None else -slopes[:, None, None] * distance
    return bias.where(visible, -torch.inf)


def _cached(
    k: Tensor,
    v: Tensor,
    pages: Tensor,
    query_starts: Tensor,
    context_lengths: Tensor,
    block_table: Tensor,
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Stores each request's rows. Gives them, their positions, and all of its keys and values."""
    block_size = pages.shape[2]
    keys, values = pages.flatten(1, 2)[..., : k.shape[1]]
    starts = query_starts[:, 0].tolist()
    for index, length in enumerate(context_lengths[:, 0].tolist()):
        rows = slice(starts[index], starts[index + 1])
        seen = torch.arange(length)
        new = seen[length - (rows.stop - rows.start) :]
        slots = block_table[index, seen // block_size] * block_size + seen % block_size
        keys[slots[new]], values[slots[new]] = k[rows].to(pages.dtype), v[rows].to(pages.dtype)
        yield rows, new, keys[slots], values[slots]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    head_dim: int,
    scale: float,
    bias: Tensor,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    q, k, v = (x.float().unflatten(1, (-1, head_dim)).transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(x), dim=0) for x in (k, v))
    scores = q @ k.mT * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + bias
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, q.shape[1], 1)], dim=-1)
    weights = scores.softmax(dim=-1)[..., : k.shape[1]]
    return (weights @ v).transpose(0, 1).flatten(1)
