"""Each op in JAX. `Context` says what a lowering is given."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from aotpack.targets.tpu.build import kernels, recurrent, scans
from aotpack.targets.tpu.build.activations import ACTIVATIONS
from aotpack.targets.tpu.build.attention import encoder_attention
from aotpack.targets.tpu.build.context import Cache, Context, Kernels
from aotpack.targets.tpu.build.experts import routed_experts
from aotpack.targets.tpu.build.matrices import matmul, rows_of
from aotpack.targets.tpu.build.packing import PackedMatrix
from aotpack.targets.tpu.build.paging import attend_paged
from aotpack.targets.tpu.build.primitives import PRIMITIVES


def _take(x: Array, indices: Array) -> Array:
    return jnp.take(x, indices, axis=0, mode="clip")


def _embedding_bag(c: Context, ids: Array, shares: Array, table: Array) -> Array:
    taps = [_take(table, ids[:, tap]) * shares[:, tap, None] for tap in range(ids.shape[1])]
    return sum(taps[1:], taps[0])


def _linear(c: Context, x: Array, weight: PackedMatrix, bias: Array | None) -> Array:
    product: Array = matmul(x, weight)
    return product if bias is None else product + bias


def _norm(
    c: Context, x: Array, weight: Array, epsilon: float, centered: bool, bias: Array | None = None
) -> Array:
    runs = x.reshape(len(x), -1, len(weight))
    if centered:
        runs -= runs.mean(axis=-1, keepdims=True)
    runs = runs * lax.rsqrt(jnp.square(runs).mean(axis=-1, keepdims=True) + epsilon) * weight
    return (runs if bias is None else runs + bias).reshape(x.shape)


def _gated_activation(c: Context, x: Array, kind: str) -> Array:
    gate, up = jnp.split(x, 2, axis=1)
    return ACTIVATIONS[kind](gate) * up


def _replace_rows(c: Context, x: Array, source: Array, indices: Array) -> Array:
    return jnp.where(indices > 0, _take(source, indices[:, 0]), x)


def _rotary_table(c: Context, positions: Array, frequencies: Array, scale: float) -> Array:
    angles = (positions[:, :, None].astype(jnp.float32) * frequencies).sum(axis=1)
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1) * scale


def _apply_rotary_emb(c: Context, x: Array, table: Array, head_dim: int) -> Array:
    cos, sin = jnp.split(table[:, None], 2, axis=-1)
    pairs, heads = cos.shape[-1], x.reshape(len(x), -1, head_dim)
    first, second = heads[..., :pairs], heads[..., pairs : 2 * pairs]
    rotated = [first * cos - second * sin, second * cos + first * sin, heads[..., 2 * pairs :]]
    return jnp.concatenate(rotated, axis=-1).reshape(x.shape)


def _paged_attention(
    c: Context, q: Array, k: Array, v: Array, cache: Cache, layer: int, **settings: Any
) -> Array:
    starts, lengths = (settings.pop(name)[:, 0] for name in ("query_starts", "context_lengths"))
    paging = (starts, lengths, settings.pop("block_table"))
    result: Array
    result, cache[layer] = attend_paged(q, k, v, cache[layer], *paging, context=c, **settings)
    return result


def _encoder_attention(
    c: Context, cu_seqlens: Array, bias: Array | None = None, **arguments: Any
) -> Array:
    has_kernel = c.kernels == Kernels.ALL and bias is None
    attend = kernels.encoder_attention if has_kernel else partial(encoder_attention, bias=bias)
    result: Array = attend(bounds=cu_seqlens[:, 0], dtype=c.dtype, **arguments)
    return result


def _causal_conv1d(c: Context, bias: Array | None, kind: str | None, **arguments: Any) -> Array:
    convolved = recurrent.lowering(recurrent.convolve)(c, **arguments)
    convolved = convolved if bias is None else convolved + bias
    return ACTIVATIONS[kind](convolved) if kind else convolved


LOWERINGS: dict[str, Callable[..., Array]] = {
    **PRIMITIVES,
    "embedding": lambda c, ids, weight: rows_of(weight, ids[:, 0]),
    "embedding_bag": _embedding_bag,
    "linear": _linear,
    "patch_conv": _linear,
    "routed_experts": routed_experts,
    "rms_norm": partial(_norm, centered=False),
    "layer_norm": partial(_norm, centered=True),
    "activation": lambda c, x, kind: ACTIVATIONS[kind](x),
    "gated_activation": _gated_activation,
    "add": lambda c, x, other: x + other,
    "mul": lambda c, x, other: x * other,
    "columns": lambda c, x, start, end: x[:, start:end],
    "select_rows": lambda c, x, indices: _take(x, indices[:, 0]),
    "replace_rows": _replace_rows,
    "regroup": lambda c, x, width: x.reshape(-1, width),
    "rotary_table": _rotary_table,
    "apply_rotary_emb": _apply_rotary_emb,
    "paged_attention": _paged_attention,
    "biased_paged_attention": _paged_attention,
    "mm_encoder_attention": _encoder_attention,
    "biased_encoder_attention": _encoder_attention,
    "softplus": lambda c, x: jax.nn.softplus(x),
    "clamp": lambda c, x, low, high: x.clip(low, high),
    "causal_conv1d": _causal_conv1d,
    "ssd_recurrence": recurrent.lowering(scans.ssd_recurrence),
    "gated_delta": recurrent.lowering(scans.gated_delta),
}
