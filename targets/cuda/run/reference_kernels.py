"""The ops that ONNX Runtime cannot run on a CPU, or not in a GPU's precision.

Each takes its op's inputs in order and its attributes by name, and refuses what the CUDA kernel
would refuse or misread.
"""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from aotpack.runtime.targets import Array


def paged_attention(
    query: Array,
    key: Array,
    value: Array,
    key_cache: Array,
    value_cache: Array,
    starts: Array,
    past_lengths: Array,
    block_table: Array,
    *optional: Array,
    num_heads: int,
    kv_num_heads: int,
    scale: float,
    local_window_size: int,
    softcap: float,
) -> Array:
    *unused, (most_new, at_most, at_least) = optional
    sinks = unused.pop(3)
    _, block_size, kv_heads, head_dim = key_cache.shape
    lengths = past_lengths + np.diff(starts)
    _require(len(unused) == 7 and all(x is None for x in unused), "it has unknown inputs")
    if sinks is not None:
        _require((sinks.dtype, sinks.shape) == (query.dtype, (num_heads,)), "its sinks are wrong")
    _require(kv_heads == kv_num_heads and head_dim % 8 == 0, "its cache has the wrong heads")
    _require(
        np.diff(starts).max() <= most_new and at_least <= lengths.max() <= at_most,
        "its lengths are outside attention_metadata",
    )
    result = np.empty(query.shape, np.float32)
    for (start, end), length, blocks in zip(pairwise(starts), lengths, block_table, strict=True):
        if start == end:
            continue
        seen = np.arange(length)
        new = seen[length - (end - start) :]
        context = []
        for cache, rows in ((key_cache, key), (value_cache, value)):
            heads = rows[start:end].reshape(-1, kv_heads, head_dim)
            cache[blocks[new // block_size], new % block_size] = heads
            context.append(cache[blocks[seen // block_size], seen % block_size])
        distance = new[:, None] - seen
        hidden = (distance < 0) | (
            distance >= (local_window_size if local_window_size > 0 else length)
        )
        queries = query[start:end].reshape(-1, num_heads, head_dim)
        result[start:end] = attend(queries, context[0], context[1], scale, softcap, hidden, sinks)
    return result


def packed_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: None,
    token_offset: Array,
    starts: Array,
    attention_bias: Array | None = None,
    *,
    num_heads: int,
    scale: float,
) -> Array:
    _require(query.dtype == np.float16 and bias is None, "it takes float16, and no bias")
    _require(query.shape[1] // num_heads % 8 == 0, "its heads are not a multiple of 8 wide")
    if attention_bias is not None:
        square = (token_offset.shape[1],) * 2
        shapes = [(1, heads, *square) for heads in (1, num_heads)]
        _require(attention_bias.shape in shapes, "its bias is not as long as the longest sequence")
        _require(attention_bias.dtype == query.dtype, "its bias has another type")
    result = np.empty(query.shape, np.float32)
    for index, (start, end) in enumerate(pairwise(starts)):
        places = index * token_offset.shape[1] + np.arange(end - start)
        _require(np.array_equal(token_offset.ravel()[start:end], places), "its offsets are wrong")
        q, k, v = (x[start:end].reshape(end - start, num_heads, -1) for x in (query, key, value))
        added = None if attention_bias is None else attention_bias[0, :, : len(q), : len(q)]
        result[start:end] = attend(q, k, v, scale, bias=added)
    return result


def attend(
    q: Array,
    k: Array,
    v: Array,
    scale: float,
    softcap: float = 0,
    hidden: Array | None = None,
    sinks: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """Each is [tokens, heads, head_dim]. One head at a time, which bounds the scores' memory."""
    q, k, v = (x.astype(np.float32) for x in (q, k, v))
    result, group = np.empty_like(q), q.shape[1] // k.shape[1]
    for head in range(q.shape[1]):
        scores = q[:, head] @ k[:, head // group].T * scale
        if softcap:
            scores = np.tanh(scores / softcap) * softcap
        if hidden is not None:
            scores[hidden] = -np.inf
        if bias is not None:
            scores += bias[head % len(bias)].astype(np.float32)
        if sinks is not None:
            scores = np.pad(scores, ((0, 0), (0, 1)), constant_values=float(sinks[head]))
        result[:, head] = _softmax(scores)[:, : len(k)] @ v[:, head // group]
    return result.reshape(len(q), -1)


def swiglu(x: Array) -> Array:
    gate, up = np.split(x.astype(np.float32), 2, axis=-1)
    return _swish(gate) * up


def normed_rotary(
    x: Array,
    scale: Array,
    first_position: Array,
    cos: Array,
    sin: Array,
    *,
    epsilon: float,
    rotary_embedding_dim: int,
    output_fp16: int,
) -> Array:
    """`x` is [1, tokens, heads, head_dim]."""
    _require(scale.dtype == cos.dtype == np.float32, "it would round between its two parts")
    _require(output_fp16 == (x.dtype == np.float16), "it would change the type")
    _require(first_position.tolist() == [0], "its rows are not the table's")
    _require(rotary_embedding_dim == 2 * cos.shape[1], "its table has another width")
    return rotated(rms_norm(x[0], scale, epsilon), cos, sin).reshape(*x.shape[:2], -1)


def rms_norm(x: Array, weight: Array, epsilon: float) -> Array:
    x = x.astype(np.float32)
    return np.asarray(x * (weight / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + epsilon)))


def rotated(heads: Array, cos: Array, sin: Array) -> Array:
    """`heads` is [tokens, heads, head_dim], and the others are [tokens, pairs] in float32."""
    pairs, cos, sin = cos.shape[1], cos[:, None], sin[:, None]
    first, second, rest = np.split(heads, [pairs, 2 * pairs], axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def experts(
    x: Array,
    logits: Array,
    *weights: Array,
    k: int,
    normalize_routing_weights: int,
    activation_type: bytes,
    activation_alpha: float = 1,
    activation_beta: float = 0,
    swiglu_limit: float = math.inf,
    swiglu_fusion: int = 0,
    expert_weight_bits: int = 8,
    block_size: int = 0,
    weights_prepacked: int = 0,
) -> Array:
    """MoE and QMoE. On a CPU, QMoE rounds activations to 8 bits, and neither has GEGLU or relu2."""
    is_gated = activation_type in (b"swiglu", b"geglu")
    _require((swiglu_fusion, weights_prepacked) == (is_gated, 0), "its layout is new")
    given: dict[int, Array] = {i: weight for i, weight in enumerate(weights) if weight is not None}
    # Where each matrix, its scales, its zero points and its bias are among the weights.
    first, second = (
        ((0, 1, 9, 2), (3, 4, 10, 5)) if block_size else ((0, -1, -1, 1), (2, -1, -1, 3))
    )
    _require(given.keys() <= {*first, *second}, "it has unknown inputs")
    _require(expert_weight_bits == (4 if first[2] in given else 8), "its zero points are new")

    def product(rows: Array, places: tuple[int, ...], expert: int) -> Array:
        scales, zero_points, bias = (given[i][expert] if i in given else None for i in places[1:])
        matrix = _expanded(block_size, given[places[0]][expert], scales, zero_points)
        result = np.asarray(rows.astype(x.dtype).astype(np.float32) @ matrix.T)
        return result if bias is None else result + bias.astype(np.float32)

    def activate(inner: Array) -> Array:
        gate, up = inner[:, 0::2], inner[:, 1::2]
        if activation_type == b"swiglu":
            gate, up = np.minimum(gate, swiglu_limit), up.clip(-swiglu_limit, swiglu_limit)
            return _swish(gate, activation_alpha) * (up + activation_beta)
        return _gelu(gate) * up if is_gated else _UNGATED[activation_type](inner)

    shares = _softmax(logits.astype(np.float32))
    chosen = np.argsort(-shares, axis=1, kind="stable")[:, :k]
    if normalize_routing_weights:
        shares /= np.take_along_axis(shares, chosen, axis=1).sum(axis=1, keepdims=True)
    result = np.zeros(x.shape, np.float32)
    for expert in np.unique(chosen):
        (rows,) = np.nonzero((chosen == expert).any(axis=1))
        inner = activate(product(x[rows], first, expert))
        result[rows] += product(inner, second, expert) * shares[rows, expert, None]
    return result


def _swish(x: Array, alpha: float = 1) -> Array:
    return np.asarray(x / (1 + np.exp(-alpha * x)))


def _gelu(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)


_UNGATED: dict[bytes, Callable[[Array], Array]] = {
    b"silu": _swish,
    b"gelu": _gelu,
    b"relu": lambda x: np.maximum(x, 0),
    b"relu2": lambda x: np.square(np.maximum(x, 0)),
}


def _expanded(
    block_size: int, values: Array, scales: Array | None = None, zero_points: Array | None = None
) -> Array:
    if scales is None:
        return values.astype(np.float32)
    if zero_points is None:
        levels = values.astype(np.float32) - 128
    else:
        zeros = unpacked(zero_points)[:, : scales.shape[1]]
        levels = unpacked(values) - zeros.repeat(block_size, axis=1)
    return np.asarray(levels * scales.astype(np.float32).repeat(block_size, axis=1))


def unpacked(rows: Array) -> Array:
    return np.stack([rows & 15, rows >> 4], axis=-1).reshape(len(rows), -1).astype(np.float32)


def _softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise ValueError(f"a CUDA kernel would not take this node: {reason}")


REFERENCE_KERNELS: dict[str, Callable[..., Array]] = {
    "PagedAttention": paged_attention,
    "PackedMultiHeadAttention": packed_attention,
    "SwiGLU": swiglu,
    "RMSNormRotary": normed_rotary,
    "MoE": experts,
    "QMoE": experts,
}
