"""The recurrent ops. ONNX Runtime's take each request's state and return its next, so they stand
between a Gather from the table of states and a ScatterND to it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import state_shape_of, weight_of
from aotpack.builder.lowering.weight_file import Slot
from aotpack.builder.ops import NORM_EPSILON
from aotpack.targets.cuda.build.emitter import FUSED, Emitter, Value
from aotpack.targets.cuda.run.steps import STATE_READ, STATE_WRITE, State


def causal_conv1d(
    g: Emitter, node: Node, x: Node, taps: Node, bias: Node | None, kind: str | None, **_: Any
) -> Value:
    if kind not in (None, "silu"):
        raise UnsupportedModelError(f"the cuda target takes causal_conv1d with silu, not {kind}")
    weight = weight_of(taps)
    count, width = weight.shape
    slot = Slot(weight.name, g.dtype, (width, 1, count))
    (by_column,) = g.stored(weight, [slot], lambda: [weight.values().T])
    inputs = [g.value(x), by_column, _starts(g), g.value(bias) if bias else None]
    activation = kind or "none"
    return _advance(g, node, "VarlenCausalConvWithState", inputs, g.dtype, activation=activation)


def ssd_recurrence(
    g: Emitter, node: Node, x: Node, steps: Node, keys: Node, queries: Node, rates: Node, **_: Any
) -> Value:
    """GatedDeltaNet without its delta is this recurrence."""
    (heads, key_dim), wide = state_shape_of(node)[:2], torch.float32
    inputs = [
        *(g.reshape(g.value(each), 0, -1, key_dim) for each in (queries, keys)),
        g.op("Mul", g.reshape(g.value(x), 0, heads, -1), g.reshape(g.value(steps), 0, heads, 1)),
        _starts(g),
        g.op("Mul", g.value(steps, wide), g.value(rates, wide)),
        None,
    ]
    scanned = _advance(g, node, "GatedDeltaNet", inputs, wide, update_rule="gated", scale=1.0)
    return g.reshape(scanned, 0, -1)


def gated_delta(
    g: Emitter, node: Node, v: Node, q: Node, k: Node, log_decay: Node, beta: Node, **_: Any
) -> Value:
    (heads, key_dim), wide = state_shape_of(node)[:2], torch.float32

    def unit_length(x: Node) -> Value:
        """The kernel's own normalizing has another epsilon."""
        return g.op(
            "SimplifiedLayerNormalization",
            g.reshape(g.value(x), 0, -1, key_dim),
            g.constant(np.full(key_dim, key_dim**-0.5), g.dtype),
            epsilon=NORM_EPSILON / key_dim,
            axis=-1,
        )

    inputs = [
        *map(unit_length, (q, k)),
        g.reshape(g.value(v), 0, heads, -1),
        _starts(g),
        *(g.value(gate, wide) for gate in (log_decay, beta)),
    ]
    return g.reshape(_advance(g, node, "GatedDeltaNet", inputs, wide), 0, -1)


def _starts(g: Emitter) -> Value:
    return g.input("paging.query_starts", ["bounds"], torch.int32)


def _advance(
    g: Emitter,
    node: Node,
    op_type: str,
    inputs: Sequence[Value | None],
    dtype: torch.dtype,
    **attributes: Any,
) -> Value:
    """ONNX Runtime keeps each matrix of a state transposed."""
    name, (*heads, rows, columns) = f"state.{node.kwargs['layer']}", state_shape_of(node)
    shape = [*heads, columns, rows]
    g.states.append(State(name=name, shape=shape, dtype=str(dtype).removeprefix("torch.")))
    table = g.input(name, ["slots", *shape], dtype)
    before = g.op("Gather", table, g.input(STATE_READ, ["requests"], torch.int32))
    result, after = g.op_with_outputs(
        op_type, [*inputs, before], [g.dtype, table.dtype], FUSED, attributes
    )
    places = g.shared(
        STATE_WRITE, lambda: g.cast(g.input(STATE_WRITE, ["requests", 1], torch.int32), torch.int64)
    )
    g.update(table, places, after)
    return result
