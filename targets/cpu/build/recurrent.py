"""The recurrent ops' calls into native/recurrent.h."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

from aotpack.builder.graph import state_shape_of, weight_of, width_of
from aotpack.builder.lowering.weight_file import round_up
from aotpack.builder.ops import NORM_EPSILON
from aotpack.targets.cpu.build.emitter import Emitter

_STATE_STRIP = 32
_SLOT_TENSORS = ("query_starts", "context_lengths", "state_slots", "state")


def _call(c: Emitter, kernel: str, struct: str, /, **fields: Any) -> None:
    c.definitions.append('#include "recurrent.h"')
    c.call(kernel, struct, **fields)


def _slots(c: Emitter, node: Node, shape: Sequence[int]) -> str:
    """Reserves floats of that shape in each slot."""
    tensors = {name: c.tensor(node.kwargs[name]) for name in _SLOT_TENSORS}  # type: ignore[arg-type]
    c.require_no_fault(f"check_slots((Slots){c.struct(**tensors)}, {c.rows(node)})")
    return c.struct(**tensors, offset=c.reserve_state(4 * math.prod(shape)))


def _causal_conv1d(
    c: Emitter, node: Node, x: Node, taps: Node, bias: Node | None, kind: str | None, **_: Any
) -> None:
    count, width = weight_of(taps).shape
    fields = {"width": width, "taps": count, "out": c.result(node), "x": x, "weights": taps}
    fields |= {"bias": bias, "activation": kind and kind.upper()}
    _call(c, "causal_conv1d", "CausalConv", **fields, slots=_slots(c, node, state_shape_of(node)))


def _scan(c: Emitter, node: Node, queries: Node, keys: Node, values: Node) -> str:
    heads, key_dim, value_dim = state_shape_of(node)
    return c.struct(
        heads=heads,
        key_heads=width_of(keys) // key_dim,
        key_dim=key_dim,
        value_dim=value_dim,
        out=c.result(node),
        queries=queries,
        keys=keys,
        values=values,
        slots=_slots(c, node, (heads, key_dim, round_up(value_dim, _STATE_STRIP))),
    )


def _ssd_scan(c: Emitter, node: Node, x: Node, keys: Node, queries: Node, **op: Any) -> None:
    """The kernel fuses the clamp of dt and the skip connection, so the op is not decomposed."""
    fields = {name: op[name] for name in ("steps", "rates", "skip", "min_step", "max_step")}
    _call(c, "ssd_scan", "SsdScan", scan=_scan(c, node, queries, keys, x), **fields)


def _gated_delta(c: Emitter, node: Node, v: Node, q: Node, k: Node, **op: Any) -> None:
    fields = {"log_decay": op["log_decay"], "beta": op["beta"], "epsilon": NORM_EPSILON}
    _call(c, "gated_delta", "GatedDelta", scan=_scan(c, node, q, k, v), **fields)


LOWERINGS: dict[str, Callable[..., None]] = {
    "causal_conv1d": _causal_conv1d,
    "ssd_scan": _ssd_scan,
    "gated_delta": _gated_delta,
}
