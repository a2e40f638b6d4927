"""The lowerings of attention. run/steps.py makes the inputs that they ask for by name."""

from typing import Any

import numpy as np
import torch
from torch.fx import Node

from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import width_of
from aotpack.targets.cuda.build.emitter import FUSED, Emitter, Value
from aotpack.targets.cuda.run.steps import BOUNDS, Layer

_MAX_HEAD_DIM = 256  # FlashAttention's


def paged_attention(g: Emitter, node: Node, q: Node, k: Node, v: Node, **op: Any) -> Value:
    layer, head_dim = op["layer"], op["head_dim"]
    heads, kv_heads = width_of(q) // head_dim, width_of(k) // head_dim
    if head_dim > _MAX_HEAD_DIM:
        raise UnsupportedModelError(f"the cuda target takes heads up to {_MAX_HEAD_DIM} wide")
    g.layers.append(Layer(layer=layer, heads=kv_heads, head_dim=head_dim))
    pages: list[int | str] = ["blocks", "block_size", kv_heads, head_dim]
    return g.op(
        "PagedAttention",
        *map(g.value, (q, k, v)),
        *(g.input(f"{part}.{layer}", pages, g.dtype) for part in ("keys", "values")),
        g.input("paging.query_starts", ["bounds"], torch.int32),
        g.input("paging.past_lengths", ["requests"], torch.int32),
        g.value(op["block_table"]),
        *[None] * 8,  # rotation, slots, sinks, norms and the cache's scales
        g.input(BOUNDS, [3], torch.int32),
        domain=FUSED,
        dtype=g.dtype,
        num_heads=heads,
        kv_num_heads=kv_heads,
        scale=float(op["scale"]),
        local_window_size=op["window"] or -1,
        softcap=float(op["softcap"]),
    )


def mm_encoder_attention(g: Emitter, node: Node, q: Node, k: Node, v: Node, **op: Any) -> Value:
    name = op["cu_seqlens"].name
    return g.op(
        "PackedMultiHeadAttention",
        *(g.value(x, torch.float16) for x in (q, k, v)),  # it takes no bfloat16
        None,
        g.input(f"{name}.offsets", [f"{name}_sequences", f"{name}_longest"], torch.int32),
        g.input(f"{name}.starts", [f"{name}_bounds"], torch.int32),
        domain=FUSED,
        dtype=torch.float16,
        num_heads=width_of(q) // op["head_dim"],
        scale=float(op["scale"]),
    )


def resize_heads(g: Emitter, node: Node, x: Node, head_dim: int, wanted: int, zeros: bool) -> Value:
    heads = width_of(x) // head_dim
    resized = g.resized(g.value(x), head_dim, wanted, heads)
    if not zeros:
        return resized
    return g.op("Mul", resized, g.constant(np.tile(np.arange(wanted) < head_dim, heads), g.dtype))
