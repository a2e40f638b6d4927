"""The cases of the recurrent ops, for a target that lowers them."""

from collections.abc import Callable

from torch.fx import Node

from aotpack.builder.conformance.op_case import OpCase, column
from aotpack.builder.graph import PAGING, STATE
from aotpack.builder.weights import Weight

STATE_SLOTS = 4
# The last request takes the slot of the first.
_SLOT_OF = (2, 0, 3, 2)
_STEPS = ({0: 1}, {0: 2, 1: 5}, {2: 71, 0: 1, 1: 28}, {0: 1, 1: 1, 2: 1}, {3: 2, 2: 33}, {3: 40})


def _state_inputs(case: OpCase) -> dict[str, Node]:
    inputs = {name: PAGING[name] for name in ("query_starts", "context_lengths")} | STATE
    case.steps = lambda _: case.draw_steps(_STEPS, state_slots=column(_SLOT_OF))
    return {name: case.graph.add_input(name, value) for name, value in inputs.items()}


def _convolution(case: OpCase) -> list[Node]:
    x, state = case.floats("x", 530), _state_inputs(case)
    return [
        case.graph.add_op(
            "causal_conv1d",
            width,
            x=case.graph.add_columns(x, 530 - width, 530),
            taps=case.weight(taps, width),
            bias=case.weight(width) if kind else None,
            **state,
            layer=layer,
            kind=kind,
        )
        for layer, (width, taps, kind) in enumerate([(530, 4, "silu"), (21, 3, None)])
    ]


def _ssd_scan(case: OpCase) -> list[Node]:
    op, results = case.graph.add_op, []
    x, keys, queries = case.floats("x", 240), case.floats("keys", 36), case.floats("queries", 36)
    raw_steps, state = case.floats("steps", 20, spread=2), _state_inputs(case)
    for layer, (heads, key_dim, limits) in enumerate([(6, 18, (0.0, 1e30)), (20, 36, (0.1, 1.5))]):
        results.append(op("softplus", heads, x=case.graph.add_columns(raw_steps, 0, heads)))
        arguments = {
            "x": x,
            "steps": results[-1],
            "keys": keys,
            "queries": queries,
            "rates": Weight.of(f"rates.{layer}", -(2 * case.normal(heads) - 2).exp()),
            "skip": case.weight(heads),
        }
        sizes = {"layer": layer, "key_dim": key_dim, "min_step": limits[0], "max_step": limits[1]}
        results.append(op("ssd_scan", 240, **arguments, **state, **sizes))
    return [*results, op("softplus", 7, x=case.floats("wide", 7, spread=60))]


def _gated_delta(case: OpCase) -> list[Node]:
    op, results = case.graph.add_op, []
    q, k, v = case.floats("q", 40), case.floats("k", 40, spread=0.01), case.floats("v", 168)
    raw, state = case.floats("gates", 28), _state_inputs(case)
    for layer, (heads, key_dim) in enumerate([(4, 20), (14, 40)]):
        first, second = (case.graph.add_columns(raw, i * heads, (i + 1) * heads) for i in (0, 1))
        rates = Weight.of(f"rates.{layer}", -(2 * case.normal(heads) - 2).exp())
        gates = {
            "log_decay": op("mul", heads, x=op("softplus", heads, x=first), other=rates),
            "beta": op("activation", heads, x=second, kind="sigmoid"),
        }
        sizes = {"layer": layer, "key_dim": key_dim}
        results.append(op("gated_delta", 168, v=v, q=q, k=k, **gates, **state, **sizes))
    return results


RECURRENT_CASES: dict[str, Callable[[OpCase], list[Node]]] = {
    "convolution": _convolution,
    "ssd_scan": _ssd_scan,
    "gated_delta": _gated_delta,
}
