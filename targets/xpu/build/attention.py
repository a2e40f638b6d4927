"""The lowerings of attention. run/inputs.py makes the inputs that they ask for by name."""

from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.op import _PagedAttentionExtension
from torch.fx import Node

from aotpack.builder.graph import width_of
from aotpack.targets.xpu.build.emitter import Emitter, Output, as_rows, floats, resized
from aotpack.targets.xpu.run.ir import ELEMENT_TYPES, UNUSED_INPUTS, Layer


def paged_attention(g: Emitter, node: Node, q: Node, k: Node, v: Node, **op: Any) -> Output:
    layer, head_dim, is_paged = op["layer"], op["head_dim"], not op["softcap"]
    kv_heads = width_of(k) // head_dim
    g.layers.append(Layer(layer=layer, heads=kv_heads, head_dim=head_dim, paged=is_paged))
    if not is_paged:
        return _capped_attention(g, q, k, v, **op)
    inputs = [
        *map(g.value, (q, k, v)),
        # The device settles the type and the layout of its cache.
        *(g.input(f"{part}.{layer}", [-1] * 4, ov.Type.dynamic) for part in ("keys", "values")),
        *(
            g.input(f"paging.{name}", [-1])
            for name in ("past_lengths", "query_starts", "blocks", "block_starts")
        ),
        floats(op["scale"]),
        ops.constant(np.int32(op["window"])),
        floats([]),  # no ALiBi
        g.input("paging.longest", []),
        *(ops.constant(np.zeros(shape, ELEMENT_TYPES[dtype])) for dtype, shape in UNUSED_INPUTS),
    ]
    attended = _PagedAttentionExtension([x.output(0) for x in inputs])
    attended.set_friendly_name(f"attention.{layer}")
    return as_rows(attended.output(0), node)


def resize_heads(
    g: Emitter, node: Node, x: Node, head_dim: int, wanted: int, zeros: bool
) -> Output:
    return as_rows(resized(g.runs(x, head_dim), wanted), node)


def _capped_attention(
    g: Emitter, q: Node, k: Node, v: Node, layer: int, head_dim: int, softcap: float, **op: Any
) -> Output:
    """PagedAttention has no soft cap, so this is plain ops over requests padded to one length.

    Plain ops cannot write to an input. The new rows are an output, which the executor stores.
    """
    kv_heads, scale, window = width_of(k) // head_dim, op["scale"], op["window"]
    cache = g.input(f"rows.{layer}", [-1, 2 * width_of(k)], getattr(ov.Type, g.precision))
    new = ops.concat([g.value(k), g.value(v)], 1)
    g.output(f"new_rows.{layer}", ops.convert(new, g.precision))
    slots, new_rows, queries, positions = (
        g.input(f"context.{name}", [-1, -1])
        for name in ("slots", "new_rows", "queries", "positions")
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
    scores = ops.matmul(ops.multiply(grouped, floats(scale / softcap)), keys, False, True)
    scores = ops.multiply(ops.tanh(scores), floats(softcap))

    longest = ops.gather(ops.shape_of(slots, "i32"), 1, 0)
    seen = ops.range(np.int32(0), longest, np.int32(1), "i32")
    distance = ops.subtract(ops.unsqueeze(positions, [1, 2, 4]), seen)
    visible = ops.greater_equal(distance, np.int32(0))
    if window:
        visible = ops.logical_and(visible, ops.less(distance, np.int32(window)))
    shares = ops.softmax(ops.select(visible, scores, floats(-np.inf)), 4)
    attended = ops.transpose(ops.matmul(shares, values, False, False), [0, 3, 1, 2, 4])
    return _unpadded(attended, width_of(q), g.input("context.places", [-1]))


def mm_encoder_attention(
    g: Emitter, node: Node, cu_seqlens: Node, head_dim: int, scale: float, **qkv: Node
) -> Output:
    """One batch of sequences padded to the longest, so that windows cost what windows should."""
    rows = g.input(f"{cu_seqlens.name}.rows", [-1, -1])
    mask = g.input(f"{cu_seqlens.name}.mask", [-1, 1, 1, -1], ov.Type.f32)

    def batched(x: Node) -> Output:
        shape = [0, 0, width_of(x) // head_dim, head_dim]
        heads = ops.reshape(ops.gather(g.value(x), rows, 0), shape, True)
        return ops.transpose(heads, [0, 2, 1, 3])

    q, k, v = (batched(qkv[name]) for name in "qkv")
    attended = ops.scaled_dot_product_attention(q, k, v, mask, floats(scale))
    places = g.input(f"{cu_seqlens.name}.places", [-1])
    return _unpadded(ops.transpose(attended, [0, 2, 1, 3]), width_of(node), places)


def _unpadded(x: Output, width: int, places: Output) -> Output:
    return ops.gather(ops.reshape(x, [-1, width], False), places, 0)
