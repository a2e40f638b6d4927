"""The recurrent ops, on OpenVINO's paged ones, which update a table of states in place."""

from typing import Any

import numpy as np
import openvino as ov
from torch.fx import Node

from aotpack.builder.graph import op_name, state_shape_of, weight_of
from aotpack.builder.ops import NORM_EPSILON
from aotpack.builder.weights import Weight
from aotpack.targets.xpu.build.activations import ACTIVATIONS
from aotpack.targets.xpu.build.emitter import Emitter, Output, as_rows, floats
from aotpack.targets.xpu.build.private_ops import private_op


def causal_conv1d(
    g: Emitter, node: Node, x: Node, taps: Node, bias: Node | None, kind: str | None, **_: Any
) -> Output:
    weight = weight_of(taps)
    count, width = weight.shape
    by_column = Weight(weight.name, (width, 1, count), lambda: weight.values().T)
    convolved = private_op(
        "PagedCausalConv1D",
        g.value(x),
        _table(g, node),
        g.constant(by_column),
        g.value(bias) if bias else floats(np.zeros(width)),
        *_paging(g),
    )
    return ACTIVATIONS[kind](convolved) if kind else convolved


def ssd_recurrence(
    g: Emitter, node: Node, x: Node, steps: Node, keys: Node, queries: Node, rates: Node, **_: Any
) -> Output:
    key_dim, head_dim = state_shape_of(node)[1:]
    scanned = private_op(
        "PagedSelectiveSSM",
        g.value(rates),
        g.value(steps),
        g.runs(keys, key_dim),
        g.runs(x, head_dim),
        g.runs(queries, key_dim),
        _table(g, node),
        *_paging(g),
    )
    return as_rows(scanned, node)


def gated_delta(
    g: Emitter, node: Node, v: Node, q: Node, k: Node, log_decay: Node, beta: Node, **_: Any
) -> Output:
    key_dim, head_dim = state_shape_of(node)[1:]
    scanned = private_op(
        "PagedGatedDeltaNet",
        g.runs(q, key_dim),
        g.runs(k, key_dim),
        g.runs(v, head_dim),
        _table(g, node),
        g.value(log_decay),
        g.value(beta),
        *_paging(g),
        use_qk_l2norm="true",
        q_l2_norm_eps=str(NORM_EPSILON),
        k_l2_norm_eps=str(NORM_EPSILON),
    )
    return as_rows(scanned, node)


def _table(g: Emitter, node: Node) -> Output:
    """OpenVINO keeps each matrix transposed, and its convolution keeps the newest row too. The
    device settles the type."""
    *heads, rows, columns = state_shape_of(node)
    shape = [-1, *heads, columns, rows + (op_name(node) == "causal_conv1d")]
    return g.input(f"state.{node.kwargs['layer']}", shape, ov.Type.dynamic)


def _paging(g: Emitter) -> list[Output]:
    names = ("query_starts", "rows", "row_starts", "past_lengths", "intervals")
    return [g.input(f"slots.{name}", [-1]) for name in names]
