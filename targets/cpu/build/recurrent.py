"""The recurrent ops' calls into native/recurrent.h."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

from aotpack.builder.graph import state_shape_of, weight_of, width_of
from aotpack.builder.lowering.weight_file import round_up
from aotpack.builder.ops import NORM_EPSILON
from aotpack.targets.cpu.build.emitter import Emitter, initializer

_STATE_STRIP = 32
_SLOT_TENSORS = ("query_starts", "context_lengths", "state_slots", "state")


def _call(c: Emitter, kernel: str, struct: str, /, **fields: Any) -> None:
    c.definitions.append('#include "recurrent.h"')
    c.call(kernel, struct, **fields)


def _slots(c: Emitter, node: Node, shape: Sequence[int]) -> str:
    """Reserves floats of that shape in each slot."""
    tensors = {name: c.tensor(node.kwargs[name]) for name in _SLOT_TENSORS}  # type: ignore[arg-type]
    c.require_no_fault(f"check_slots((Slots){initializer(**tensors)}, {c.rows(node)})")
    return initializer(**tensors, offset=c.reserve_state(4 * math.prod(shape)))


def _softplus(c: Emitter, node: Node, x: Node) -> None:
    size = {"rows": c.rows(node), "width": width_of(node)}
    _call(c, "softplus", "Softplus", **size, out=c.result(node), x=c.view(x))


def _causal_conv1d(
    c: Emitter, node: Node, x: Node, taps: Node, bias: Node | None, kind: str | None, **_: Any
) -> None:
    count, width = weight_of(taps).shape
    _call(
        c,
        "causal_conv1d",
        "CausalConv",
        width=width,
        taps=count,
        out=c.result(node),
        x=c.view(x),
        weights=c.floats(taps),
        bias=c.floats(bias),
        activation=kind and kind.upper(),
        slots=_slots(c, node, state_shape_of(node)),
    )


def _scan(c: Emitter, node: Node, queries: Node, keys: Node, values: Node) -> str:
    heads, key_dim, value_dim = state_shape_of(node)
    return initializer(
        heads=heads,
        key_heads=width_of(keys) // key_dim,
        key_dim=key_dim,
        value_dim=value_dim,
        out=c.result(node),
        queries=c.view(queries),
        keys=c.view(keys),
        values=c.view(values),
        slots=_slots(c, node, (heads, key_dim, round_up(value_dim, _STATE_STRIP))),
    )


def _ssd_scan(
    c: Emitter,
    node: Node,
    x: Node,
    steps: Node,
    keys: Node,
    queries: Node,
    rates: Node,
    skip: Node,
    min_step: float,
    max_step: float,
    **_: Any,
) -> None:
    _call(
        c,
        "ssd_scan",
        "SsdScan",
        scan=_scan(c, node, queries, keys, x),
        steps=c.view(steps),
        rates=c.floats(rates),
        skip=c.floats(skip),
        min_step=float(min_step),
        max_step=float(max_step),
    )


def _gated_delta(
    c: Emitter, node: Node, v: Node, q: Node, k: Node, log_decay: Node, beta: Node, **_: Any
) -> None:
    _call(
        c,
        "gated_delta",
        "GatedDelta",
        scan=_scan(c, node, q, k, v),
        log_decay=c.view(log_decay),
        beta=c.view(beta),
        epsilon=NORM_EPSILON,
    )


LOWERINGS: dict[str, Callable[..., None]] = {
    "softplus": _softplus,
    "causal_conv1d": _causal_conv1d,
    "ssd_scan": _ssd_scan,
    "gated_delta": _gated_delta,
}
