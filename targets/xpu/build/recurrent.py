"""The recurrent ops, on OpenVINO's paged ones, which update a table of states in place."""

from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from torch.fx import Node

from aotpack.builder.graph import weight_of, width_of
from aotpack.builder.recurrent_ops import NORM_EPSILON
from aotpack.builder.weights import Weight
from aotpack.targets.xpu.build.activations import ACTIVATIONS
from aotpack.targets.xpu.build.emitter import Emitter, Output, floats
from aotpack.targets.xpu.build.private_ops import private_op


def causal_conv1d(
    g: Emitter, node: Node, x: Node, taps: Node, bias: Node | None, kind: str | None, **state: Any
) -> Output:
    weight = weight_of(taps)
    count, width = weight.shape
    by_column = Weight(weight.name, (width, 1, count), lambda: weight.values().T)
    blended = private_op(
        "PagedCausalConv1D",
        g.value(x),
        _table(g, state["layer"], width, count),
        g.constant(by_column),
        g.value(bias) if bias else floats(np.zeros(width)),
        *_paging(g),
    )
    return ACTIVATIONS[kind](blended) if kind else blended


def ssd_scan(
    g: Emitter,
    node: Node,
    x: Node,
    steps: Node,
    keys: Node,
    queries: Node,
    rates: Node,
    skip: Node,
    key_dim: int,
    min_step: float,
    max_step: float,
    **state: Any,
) -> Output:
    heads = width_of(steps)
    head_dim = width_of(x) // heads
    by_head = _runs(g, x, head_dim)
    scanned = private_op(
        "PagedSelectiveSSM",
        g.value(rates),
        ops.clamp(g.value(steps), min_step, min(max_step, float(np.finfo(np.float32).max))),
        _runs(g, keys, key_dim),
        by_head,
        _runs(g, queries, key_dim),
        _table(g, state["layer"], heads, head_dim, key_dim),
        *_paging(g),
    )
    skipped = ops.multiply(by_head, ops.unsqueeze(g.value(skip), [1]))
    return ops.reshape(ops.add(scanned, skipped), [0, width_of(x)], True)


def gated_delta(
    g: Emitter,
    node: Node,
    v: Node,
    q: Node,
    k: Node,
    log_decay: Node,
    beta: Node,
    key_dim: int,
    **state: Any,
) -> Output:
    heads = width_of(beta)
    head_dim = width_of(v) // heads
    recalled = private_op(
        "PagedGatedDeltaNet",
        _runs(g, q, key_dim),
        _runs(g, k, key_dim),
        _runs(g, v, head_dim),
        _table(g, state["layer"], heads, head_dim, key_dim),
        g.value(log_decay),
        g.value(beta),
        *_paging(g),
        use_qk_l2norm="true",
        q_l2_norm_eps=str(NORM_EPSILON),
        k_l2_norm_eps=str(NORM_EPSILON),
    )
    return ops.reshape(recalled, [0, width_of(v)], True)


def _runs(g: Emitter, x: Node, length: int) -> Output:
    return ops.reshape(g.value(x), [0, width_of(x) // length, length], True)


def _table(g: Emitter, layer: int, *shape: int) -> Output:
    """The device settles its type."""
    return g.input(f"state.{layer}", [-1, *shape], ov.Type.dynamic)


def _paging(g: Emitter) -> list[Output]:
    names = ("query_starts", "rows", "row_starts", "past_lengths", "intervals")
    return [g.input(f"slots.{name}", [-1]) for name in names]
