"""The lowerings of attention. run/inputs.py makes the inputs that they ask for by name."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.op import _PagedAttentionExtension
from torch.fx import Node

from aotpack.builder.graph import weight_of, width_of
from aotpack.targets.program_inputs import BLOCK_TABLE
from aotpack.targets.xpu.build.emitter import (
    Emitter,
    Output,
    as_rows,
    floats,
    precise,
    resized,
    span,
)
from aotpack.targets.xpu.run.ir import ELEMENT_TYPES, SINKS_INPUT, UNUSED_INPUTS, Layer, label_of

_MAX_HEAD_DIM = 512  # the widest that OpenVINO tests its GPU kernels with
# Finite, since a kernel that works in tiles gives NaN for a tile of nothing but -inf.
_OUTSIDE_WINDOW = -3e4


def kernel_takes(op: Mapping[str, Any]) -> bool:
    """PagedAttention has no soft cap and no chunks. Its ALiBi may shift all of a row's scores,
    which a sink would feel, and is not known to follow a window."""
    if op.get("slopes") and (op["window"] or op["sinks"]):
        return False
    return not op["softcap"] and not op.get("chunk") and op["head_dim"] <= _MAX_HEAD_DIM


def paged_attention(g: Emitter, node: Node, q: Node, k: Node, v: Node, **op: Any) -> Output:
    head_dim, is_paged = op["head_dim"], kernel_takes(op)
    kv_heads, slopes, sinks = width_of(k) // head_dim, op.get("slopes"), op.get("sinks")
    layer = Layer(layer=op["layer"], heads=kv_heads, head_dim=head_dim, paged=is_paged)
    if group := op["block_table"].name.removeprefix(BLOCK_TABLE):
        layer["group"] = group
    g.layers.append(layer)
    label = label_of(layer)
    if not is_paged:
        return _plain_attention(g, q, k, v, label, group, **op)
    inputs = [
        *map(g.value, (q, k, v)),
        # The device settles the type and the layout of its cache.
        *(g.input(f"{part}.{label}", [-1] * 4, ov.Type.dynamic) for part in ("keys", "values")),
        *(
            g.input(f"paging.{name}", [-1])
            for name in ("past_lengths", "query_starts", f"blocks{group}", "block_starts")
        ),
        floats(op["scale"]),
        ops.constant(np.int32(op["window"])),
        g.value(slopes) if slopes else floats([]),
        g.input("paging.longest", []),
        *(ops.constant(np.zeros(shape, ELEMENT_TYPES[dtype])) for dtype, shape in UNUSED_INPUTS),
    ]
    if sinks:  # a GPU takes only a constant, with no Reshape after it
        shape = (1, width_of(q) // head_dim, 1, 1)
        inputs[SINKS_INPUT] = g.constant(replace(weight_of(sinks), shape=shape))
        layer["sinks"] = True
    attended = _PagedAttentionExtension([x.output(0) for x in inputs])
    attended.set_friendly_name(f"attention.{label}")
    return as_rows(attended.output(0), node)


def resize_heads(
    g: Emitter, node: Node, x: Node, head_dim: int, wanted: int, zeros: bool
) -> Output:
    return as_rows(resized(g.runs(x, head_dim), wanted), node)


def _plain_attention(
    g: Emitter, q: Node, k: Node, v: Node, label: str, group: str, head_dim: int, **op: Any
) -> Output:
    """Plain ops over requests padded to one length, for a layer that PagedAttention cannot take.

    Plain ops cannot write to an input. The new rows are an output, which the executor stores.
    """
    kv_heads, scale, softcap = width_of(k) // head_dim, op["scale"], op["softcap"]
    cache = g.input(f"rows.{label}", [-1, 2 * width_of(k)], getattr(ov.Type, g.precision))
    new = ops.concat([g.value(k), g.value(v)], 1)
    g.output(f"new_rows.{label}", ops.convert(new, g.precision))
    slots, new_rows, queries, positions = (
        g.input(f"context.{name}", [-1, -1])
        for name in (f"slots{group}", "new_rows", "queries", "positions")
    )
    context = ops.select(
        ops.unsqueeze(ops.less(new_rows, np.int32(0)), [2]),
        ops.convert(ops.gather(cache, slots, 0), "f32"),
        ops.gather(new, ops.maximum(new_rows, np.int32(0)), 0),
    )
    # [requests, kv heads, heads of each, tokens, head_dim]
    keys, values, grouped = (
        ops.transpose(ops.reshape(x, [0, 0, kv_heads, -1, head_dim], True), [0, 2, 3, 1, 4])
        for x in (*ops.split(context, 2, 2).outputs(), ops.gather(g.value(q), queries, 0))
    )
    scores = ops.matmul(ops.multiply(grouped, floats(scale / (softcap or 1))), keys, False, True)
    if softcap:
        scores = ops.multiply(ops.tanh(scores), floats(softcap))

    def by_head(vector: Node) -> Output:
        return ops.reshape(g.value(vector), [kv_heads, -1, 1, 1], False)

    positions = ops.unsqueeze(positions, [1, 2, 4])
    distance = ops.subtract(positions, _column_numbers(slots))
    if slopes := op.get("slopes"):  # a distance may be past float16's end
        penalty = ops.multiply(precise(ops.convert(distance, "f32")), by_head(slopes))
        scores = ops.subtract(scores, precise(penalty))
    visible = ops.greater_equal(distance, np.int32(0))
    if window := op["window"]:
        visible = ops.logical_and(visible, ops.less(distance, np.int32(window)))
    if chunk := op.get("chunk"):
        into_chunk = ops.floor_mod(positions, np.int32(chunk))
        visible = ops.logical_and(visible, ops.less_equal(distance, into_chunk))
    scores = ops.select(visible, scores, floats(-np.inf))
    if sinks := op.get("sinks"):
        column = ops.broadcast(by_head(sinks), ops.shape_of(span(scores, 0, 1)))
        shares = span(ops.softmax(ops.concat([scores, column], 4), 4), 0, -1)
    else:
        shares = ops.softmax(scores, 4)
    attended = ops.transpose(ops.matmul(shares, values, False, False), [0, 3, 1, 2, 4])
    return _unpadded(attended, width_of(q), g.input("context.places", [-1]))


def encoder_attention(
    g: Emitter, node: Node, cu_seqlens: Node, head_dim: int, scale: float, **op: Any
) -> Output:
    """One batch of sequences padded to the longest, so that windows cost what windows should."""
    rows = g.input(f"{cu_seqlens.name}.rows", [-1, -1])
    mask = g.input(f"{cu_seqlens.name}.mask", [-1, 1, 1, -1], ov.Type.f32)
    window, bias = op.get("window", 0), op.get("bias")
    if window or bias:
        key = (cu_seqlens, window, bias and weight_of(bias))
        mask = g.shared(key, lambda: _biased_mask(g, mask, rows, window, bias))

    def batched(x: Node) -> Output:
        shape = [0, 0, width_of(x) // head_dim, head_dim]
        heads = ops.reshape(ops.gather(g.value(x), rows, 0), shape, True)
        return ops.transpose(heads, [0, 2, 1, 3])

    q, k, v = (batched(op[name]) for name in "qkv")
    attended = ops.scaled_dot_product_attention(q, k, v, mask, floats(scale))
    places = g.input(f"{cu_seqlens.name}.places", [-1])
    return _unpadded(ops.transpose(attended, [0, 2, 1, 3]), width_of(node), places)


def _biased_mask(g: Emitter, mask: Output, rows: Output, window: int, bias: Node | None) -> Output:
    """[sequences, heads or 1, queries, keys]"""
    numbers = _column_numbers(rows)
    ahead = ops.subtract(numbers, ops.unsqueeze(numbers, [1]))
    if window:
        is_near = ops.less(ops.abs(ahead), np.int32(window))
        mask = ops.add(mask, ops.select(is_near, floats(0), floats(_OUTSIDE_WINDOW)))
    if bias:
        reach = np.int32(weight_of(bias).shape[1] // 2)
        columns = ops.add(ops.minimum(ops.maximum(ahead, -reach), reach), reach)
        mask = ops.add(mask, ops.gather(g.value(bias), columns, 1))
    return mask


def _column_numbers(matrix: Output) -> Output:
    width = ops.gather(ops.shape_of(matrix, "i32"), 1, 0)
    return ops.range(np.int32(0), width, np.int32(1), "i32")


def _unpadded(x: Output, width: int, places: Output) -> Output:
    return ops.gather(ops.reshape(x, [-1, width], False), places, 0)
