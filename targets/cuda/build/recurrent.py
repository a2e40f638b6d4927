"""The recurrent ops. ONNX Runtime's take each request's state and return its next, so they stand
between a Gather from the table of states and a ScatterND to it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import weight_of, width_of
from aotpack.builder.lowering.weight_file import Slot
from aotpack.builder.recurrent_ops import NORM_EPSILON
from aotpack.targets.cuda.build.emitter import FUSED, Emitter, Value
from aotpack.targets.cuda.run.steps import STATE_READ, STATE_WRITE, State


def softplus(g: Emitter, node: Node, x: Node) -> Value:
    return g.op("Softplus", g.value(x, torch.float32))


def causal_conv1d(
    g: Emitter, node: Node, x: Node, taps: Node, bias: Node | None, kind: str | None, **state: Any
) -> Value:
    if kind not in (None, "silu"):
        raise UnsupportedModelError(f"the cuda target takes causal_conv1d with silu, not {kind}")
    weight = weight_of(taps)
    count, width = weight.shape
    slot = Slot(weight.name, g.dtype, (width, 1, count))
    (by_column,) = g.stored(weight, [slot], lambda: [weight.values().T])
    inputs = [g.value(x), by_column, _starts(g), g.value(bias) if bias else None]
    table = _table(g, state["layer"], (width, count - 1), g.dtype)
    return _advance(g, "VarlenCausalConvWithState", inputs, table, activation=kind or "none")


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
) -> Value:
    """GatedDeltaNet without its delta is this scan."""
    heads, wide = width_of(steps), torch.float32
    limits = (min_step, min(max_step, torch.finfo(wide).max))
    step = g.op("Clip", g.value(steps, wide), *(g.constant(limit, wide) for limit in limits))
    by_head = g.reshape(g.value(x), 0, heads, -1)
    inputs = [
        *(g.reshape(g.value(each), 0, -1, key_dim) for each in (queries, keys)),
        g.op("Mul", by_head, g.reshape(g.cast(step, g.dtype), 0, heads, 1)),
        _starts(g),
        g.op("Mul", step, g.value(rates, wide)),
        None,
    ]
    table = _table(g, state["layer"], (heads, width_of(x) // heads, key_dim), wide)
    scanned = _advance(g, "GatedDeltaNet", inputs, table, update_rule="gated", scale=1.0)
    skipped = g.op("Mul", by_head, g.reshape(g.value(skip), heads, 1))
    return g.reshape(g.op("Add", scanned, skipped), 0, -1)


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
) -> Value:
    def unit_length(x: Node) -> Value:
        """The kernel's own normalizing has another epsilon."""
        return g.op(
            "SimplifiedLayerNormalization",
            g.reshape(g.value(x), 0, -1, key_dim),
            g.constant(np.full(key_dim, key_dim**-0.5), g.dtype),
            epsilon=NORM_EPSILON / key_dim,
            axis=-1,
        )

    heads, wide = width_of(beta), torch.float32
    inputs = [
        *map(unit_length, (q, k)),
        g.reshape(g.value(v), 0, heads, -1),
        _starts(g),
        *(g.value(gate, wide) for gate in (log_decay, beta)),
    ]
    table = _table(g, state["layer"], (heads, width_of(v) // heads, key_dim), wide)
    return g.reshape(_advance(g, "GatedDeltaNet", inputs, table), 0, -1)


def _starts(g: Emitter) -> Value:
    return g.input("paging.query_starts", ["bounds"], torch.int32)


def _table(g: Emitter, layer: int, shape: tuple[int, ...], dtype: torch.dtype) -> Value:
    name = f"state.{layer}"
    g.states.append(State(name=name, shape=list(shape), dtype=str(dtype).removeprefix("torch.")))
    return g.input(name, ["slots", *shape], dtype)


def _advance(
    g: Emitter, op_type: str, inputs: Sequence[Value | None], table: Value, **attributes: Any
) -> Value:
    before = g.op("Gather", table, g.input(STATE_READ, ["requests"], torch.int32))
    result, after = g.op_with_outputs(
        op_type, [*inputs, before], [g.dtype, table.dtype], FUSED, attributes
    )
    places = g.shared(
        STATE_WRITE, lambda: g.cast(g.input(STATE_WRITE, ["requests", 1], torch.int32), torch.int64)
    )
    g.update(table, places, after)
    return result
