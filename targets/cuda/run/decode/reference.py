"""Runs a plan in numpy, for the check route. Each function takes its kernel's inputs in order."""

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace as Constants

import numpy as np

from aotpack.runtime.targets import Array
from aotpack.targets.cuda.run.decode.plan import Plan
from aotpack.targets.cuda.run.reference_kernels import attend, rms_norm, rotated, swiglu, unpacked

_ROWS_AT_ONCE = 256  # of a matrix, so that its floats stay in the CPU's cache


def run_plan(plan: Plan, data: memoryview, inputs: Mapping[str, Array]) -> Array:
    """`inputs` include the cache, which it writes to."""
    values = dict(inputs)
    for name, weight in plan["weights"].items():
        flat = np.frombuffer(data, weight["dtype"], math.prod(weight["shape"]), weight["offset"])
        values[name] = flat.reshape(weight["shape"])
    for kernel in plan["kernels"]:
        operands = (values[name] if name else None for name in kernel["inputs"])
        result = REFERENCES[kernel["name"]](Constants(**kernel["constants"]), *operands)
        is_wide = kernel["constants"].get("IS_FLOAT32")
        values[kernel["result"]] = result.astype(np.float32 if is_wide else np.float16)
    return values[plan["kernels"][-1]["result"]]


def _embedding(c: Constants, ids: Array, *matrix: Array) -> Array:
    return _weights(c, ids[:, 0], *matrix)


def _linear(
    c: Constants,
    x: Array,
    norm: Array,
    levels: Array,
    scales: Array,
    zero_points: Array | None,
    bias: Array | None,
    residual: Array | None,
) -> Array:
    if c.HAS_NORM:
        x = rms_norm(x, norm, c.EPSILON).astype(x.dtype)
    x, starts = x.astype(np.float32), range(0, len(levels), _ROWS_AT_ONCE)
    pieces = (_weights(c, slice(i, i + _ROWS_AT_ONCE), levels, scales, zero_points) for i in starts)
    y = np.hstack([x @ piece.T for piece in pieces])[:, : c.OUTPUTS * (1 + c.IS_GATED)]
    for term in (bias, residual):
        if term is not None:
            y += term
    return swiglu(y) if c.IS_GATED else y


def _attention(
    c: Constants,
    qkv: Array,
    q_norm: Array,
    k_norm: Array,
    positions: Array,
    frequencies: Array,
    keys: Array,
    values: Array,
    past_lengths: Array,
    block_table: Array,
) -> Array:
    heads = qkv.reshape(len(qkv), -1, c.HEAD_DIM)
    q, k, v = np.split(heads, [c.HEADS, c.HEADS + c.KV_HEADS], axis=1)
    if c.HAS_NORM:
        q, k = rms_norm(q, q_norm, c.EPSILON), rms_norm(k, k_norm, c.EPSILON)
    angles = (positions[:, :, None].astype(np.float32) * frequencies).sum(axis=1)
    cos, sin = np.cos(angles) * c.ROTARY_SCALE, np.sin(angles) * c.ROTARY_SCALE
    q, k = rotated(q, cos, sin), rotated(k, cos, sin)
    results, block_size = [], keys.shape[1]
    for row, (position, blocks) in enumerate(zip(past_lengths, block_table, strict=True)):
        seen = np.arange(position + 1)[-c.WINDOW :]
        pages, places = blocks[seen // block_size], seen % block_size
        keys[pages[-1], places[-1]], values[pages[-1], places[-1]] = k[row], v[row]
        results.append(attend(q[row, None], keys[pages, places], values[pages, places], c.SCALE))
    return np.concatenate(results)


def _weights(
    c: Constants, rows: Array | slice, levels: Array, scales: Array, zero_points: Array | None
) -> Array:
    packed, scales = levels[rows], scales[rows]
    floats = packed.astype(np.float32) if c.BITS == 8 else unpacked(packed)
    groups = floats.reshape(len(floats), -1, c.GROUP)
    if zero_points is None:
        groups -= 1 << (c.BITS - 1)
    else:
        groups -= unpacked(zero_points[rows])[:, : scales.shape[1], None]
    groups *= scales.astype(np.float32)[:, :, None]
    return groups.reshape(len(groups), c.COLUMNS)


REFERENCES: dict[str, Callable[..., Array]] = {
    "embedding": _embedding,
    "linear": _linear,
    "attention": _attention,
}
