"""The lowerings of attention. run/steps.py makes the inputs that they ask for by name."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import weight_of, width_of
from aotpack.builder.lowering.weight_file import Slot
from aotpack.builder.weights import Weight
from aotpack.targets.cuda.build.emitter import FUSED, Emitter, Value
from aotpack.targets.cuda.run.shapes import MAX_FLASH_HEAD_DIM
from aotpack.targets.cuda.run.steps import BOUNDS, Layer

_MAX_HEAD_DIM = 512
_OUTSIDE_WINDOW = -3e4  # finite, since a tile of nothing but -inf could give NaN


def paged_attention(g: Emitter, node: Node, q: Node, k: Node, v: Node, **op: Any) -> Value:
    layer, head_dim = op["layer"], op["head_dim"]
    heads, kv_heads = width_of(q) // head_dim, width_of(k) // head_dim
    sinks = op.get("sinks")
    lacking = {
        f"heads wider than {_MAX_HEAD_DIM}": head_dim > _MAX_HEAD_DIM,
        f"sinks in heads wider than {MAX_FLASH_HEAD_DIM}": sinks and head_dim > MAX_FLASH_HEAD_DIM,
        "ALiBi": op.get("slopes"),
        "chunked form, in which a token sees only its own chunk": op.get("chunk"),
    }
    if forms := [form for form, is_wanted in lacking.items() if is_wanted]:
        raise UnsupportedModelError(f"the cuda target's attention has no {' and no '.join(forms)}")
    cache = Layer(layer=layer, heads=kv_heads, head_dim=head_dim)
    if cache not in g.layers:  # each cache group has a layer of this number
        g.layers.append(cache)
    pages: list[int | str] = ["blocks", "block_size", kv_heads, head_dim]
    return g.op(
        "PagedAttention",
        *map(g.value, (q, k, v)),
        *(g.input(f"{part}.{layer}", pages, g.dtype) for part in ("keys", "values")),
        g.input("paging.query_starts", ["bounds"], torch.int32),
        g.input("paging.past_lengths", ["requests"], torch.int32),
        g.value(op["block_table"]),
        *[None] * 3,  # rotation and slots
        g.value(sinks) if sinks else None,
        *[None] * 4,  # norms and the cache's scales
        g.input(BOUNDS, [3], torch.int32),
        domain=FUSED,
        dtype=g.dtype,
        num_heads=heads,
        kv_num_heads=kv_heads,
        scale=float(op["scale"]),
        local_window_size=op["window"] or -1,
        softcap=float(op["softcap"]),
    )


def encoder_attention(g: Emitter, node: Node, q: Node, k: Node, v: Node, **op: Any) -> Value:
    name = op["cu_seqlens"].name
    offsets = g.input(f"{name}.offsets", [f"{name}_sequences", f"{name}_longest"], torch.int32)
    window, bias = op.get("window", 0), weight_of(op["bias"]) if op.get("bias") else None
    added = None
    if window or bias:
        added = g.shared((name, window, bias), lambda: _score_bias(g, offsets, window, bias))
    return g.op(
        "PackedMultiHeadAttention",
        *(g.value(x, torch.float16) for x in (q, k, v)),  # it takes no bfloat16
        None,
        offsets,
        g.input(f"{name}.starts", [f"{name}_bounds"], torch.int32),
        added,
        domain=FUSED,
        dtype=torch.float16,
        num_heads=width_of(q) // op["head_dim"],
        scale=float(op["scale"]),
    )


def _score_bias(g: Emitter, offsets: Value, window: int, bias: Weight | None) -> Value:
    """[1, heads or 1, longest, longest], from a table by how far ahead of its query a key is."""
    heads, columns = bias.shape if bias else (1, 1)
    reach = window or columns // 2

    def table() -> list[Tensor]:
        ahead = torch.arange(-reach, reach + 1)
        values = bias.values() if bias else torch.zeros(1, 1)
        values = values[:, (ahead + columns // 2).clamp(0, columns - 1)]
        return [values.where(ahead.abs() < window, _OUTSIDE_WINDOW) if window else values]

    def number(value: int) -> Value:
        return g.constant(value, torch.float32)

    slot = Slot(bias.name if bias else "window", torch.float16, (1, heads, 2 * reach + 1))
    (stored,) = g.stored((bias, window), [slot], table)
    # A row of `offsets` is as long as the longest sequence, so counting along it needs no shape.
    row = g.cast(g.op("Gather", offsets, g.constant(0)), torch.float32)
    places = g.op("CumSum", g.op("Clip", row, number(1), number(1)), g.constant(0))
    shifted = g.op("Sub", g.op("Add", places, number(reach)), g.reshape(places, -1, 1))
    nearest = g.op("Clip", shifted, number(0), number(2 * reach))
    return g.op("Gather", stored, g.cast(nearest, torch.int32), axis=2)


def resize_heads(g: Emitter, node: Node, x: Node, head_dim: int, wanted: int, zeros: bool) -> Value:
    heads = width_of(x) // head_dim
    resized = g.resized(g.value(x), head_dim, wanted, heads)
    if not zeros:
        return resized
    return g.op("Mul", resized, g.constant(np.tile(np.arange(wanted) < head_dim, heads), g.dtype))
