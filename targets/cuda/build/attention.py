"""The lowerings of attention. run/steps.py makes the inputs that they ask for by name."""

import numpy as np
import torch
from torch.fx import Node

from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import width_of
from aotpack.builder.lowering.weight_file import round_up
from aotpack.targets.cuda.build.emitter import FUSED, Emitter, Value
from aotpack.targets.cuda.run.steps import BOUNDS, Layer

_HEAD_MULTIPLE = 8
_MAX_HEAD_DIM = 256  # FlashAttention's


def paged_attention(
    g: Emitter,
    node: Node,
    q: Node,
    k: Node,
    v: Node,
    block_table: Node,
    layer: int,
    head_dim: int,
    scale: float,
    window: int,
    softcap: float,
    **paging: Node,
) -> Value:
    heads, kv_heads = width_of(q) // head_dim, width_of(k) // head_dim
    padded = round_up(head_dim, _HEAD_MULTIPLE)
    if padded > _MAX_HEAD_DIM:
        raise UnsupportedModelError(f"the cuda target takes heads up to {_MAX_HEAD_DIM} wide")
    g.layers.append(Layer(layer=layer, heads=kv_heads, head_dim=padded))
    pages: list[int | str] = ["blocks", "block_size", kv_heads, padded]
    attended = g.op(
        "PagedAttention",
        *_padded_heads(g, (q, k, v), head_dim, g.dtype),
        *(g.input(f"{part}.{layer}", pages, g.dtype) for part in ("keys", "values")),
        g.input("paging.query_starts", ["bounds"], torch.int32),
        g.input("paging.past_lengths", ["requests"], torch.int32),
        g.value(block_table),
        *[None] * 8,  # rotation, slots, sinks, norms and the cache's scales
        g.input(BOUNDS, [3], torch.int32),
        domain=FUSED,
        dtype=g.dtype,
        num_heads=heads,
        kv_num_heads=kv_heads,
        scale=float(scale),
        local_window_size=window or -1,
        softcap=float(softcap),
    )
    return g.resized(attended, padded, head_dim, heads)


def mm_encoder_attention(
    g: Emitter,
    node: Node,
    q: Node,
    k: Node,
    v: Node,
    cu_seqlens: Node,
    head_dim: int,
    scale: float,
) -> Value:
    heads, name = width_of(q) // head_dim, cu_seqlens.name
    attended = g.op(
        "PackedMultiHeadAttention",
        *_padded_heads(g, (q, k, v), head_dim, torch.float16),  # it takes no bfloat16
        None,
        g.input(f"{name}.offsets", [f"{name}_sequences", f"{name}_longest"], torch.int32),
        g.input(f"{name}.starts", [f"{name}_bounds"], torch.int32),
        domain=FUSED,
        dtype=torch.float16,
        num_heads=heads,
        scale=float(scale),
    )
    return g.resized(attended, round_up(head_dim, _HEAD_MULTIPLE), head_dim, heads)


def _padded_heads(
    g: Emitter, qkv: tuple[Node, Node, Node], head_dim: int, dtype: torch.dtype
) -> list[Value]:
    """The query's added columns are zeros, so the keys' do not count."""
    padded = round_up(head_dim, _HEAD_MULTIPLE)
    q, k, v = (g.resized(g.value(x, dtype), head_dim, padded, width_of(x) // head_dim) for x in qkv)
    if padded > head_dim:
        is_real = np.tile(np.arange(padded) < head_dim, width_of(qkv[0]) // head_dim)
        q = g.op("Mul", q, g.constant(is_real, dtype))
    return [q, k, v]
