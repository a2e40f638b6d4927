"""The cases of the primitives, and of the experts that they route to.

Whatever decides a choice is a whole number, so that no target's rounding can change it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from aotpack.builder.conformance.op_case import OpCase
from aotpack.builder.graph import width_of
from aotpack.builder.weights import Weight


def _apply(case: OpCase, function: str, *operands: Node | Weight | float) -> Node:
    given = [
        Weight.of(repr(x), torch.tensor([x]).float()) if isinstance(x, int | float) else x
        for x in operands
    ]
    width = max(x.shape[0] if isinstance(x, Weight) else width_of(x) for x in given)
    named = dict.fromkeys("xyz") | dict(zip("xyz", given, strict=False))
    return case.graph.add_op("pointwise", width, function=function, **named)


def _whole_numbers(case: OpCase, name: str, width: int, limit: int) -> Node:
    return case.graph.add_op("to_float", width, x=case.integers(name, width, limit))


def _functions(case: OpCase) -> list[Node]:
    apply = partial(_apply, case)
    x, y, column = case.floats("x", 38), case.floats("y", 38), case.floats("column", 1)
    few, others = (_whole_numbers(case, name, 38, 4) for name in ("few", "others"))
    positions = _whole_numbers(case, "positions", 1, 100_000)
    positive, is_few = apply("add", apply("abs", x), 0.5), apply("less", few, 2)
    return [
        *(apply(name, x) for name in ("neg", "exp", "sin", "cos", "tanh", "erf")),
        *(apply(name, positive) for name in ("sqrt", "log")),
        *(apply(name, x, y) for name in ("add", "sub", "mul", "maximum", "minimum")),
        *(apply(name, few, others) for name in ("less", "less_equal", "equal")),
        apply("pow", positive, apply("tanh", y)),
        apply("div", case.weight(38), positive),
        apply("sub", column, y),
        apply("mul", column, case.weight(38)),
        apply("floor", apply("div", apply("sub", few, 3), 2)),
        apply("where", is_few, x, column),
        apply("exp", apply("where", is_few, -torch.inf, y)),
        apply("sub", positions, apply("mul", apply("floor", apply("div", positions, 8)), 8)),
        apply("sin", positions),
    ]


def _runs(case: OpCase) -> list[Node]:
    op, x, y = case.graph.add_op, case.floats("x", 60), case.floats("y", 7)
    scores, places = _whole_numbers(case, "scores", 60, 40), _whole_numbers(case, "places", 5, 23)
    masked = _apply(case, "where", _apply(case, "less", scores, 37), -torch.inf, scores)
    sources = [59, 0, 0, 0, *range(20, 41), *range(1, 60, 2)]
    return [
        *(
            op("reduce_runs", 60 // run, x=x, run=run, kind=kind)
            for run in (3, 20, 60)
            for kind in ("sum", "max")
        ),
        op("take_columns", len(sources), x=x, sources=sources),
        _apply(case, "mul", x, op("take_columns", 60, x=y, sources=[2] * 30 + [5] * 30)),
        op("join_columns", 67, x=y, other=x),
        op("top_k", 6, x=masked, run=60, count=6),
        op("top_k", 24, x=scores, run=5, count=2),
        op("gather_runs", 5, x=x, indices=places, run=1),
        op("gather_runs", 15, x=x, indices=places, run=3),
        op("gather_runs", 95, x=case.weight(23 * 19), indices=places, run=19),
    ]


def _experts(case: OpCase, *layers: dict[str, Any]) -> list[Node]:
    x, scores = case.floats("x", 72), _whole_numbers(case, "scores", 7, 40)
    ids = case.graph.add_op("top_k", 3, x=scores, run=7, count=3)
    shares, results = case.floats("shares", 3), []
    for layer in layers:
        settings: dict[str, Any] = {
            "kind": "silu",
            "form": "gated",
            "limit": 0.0,
            "offset": 0.0,
        } | layer
        inner, has_bias = settings.pop("inner"), settings.pop("has_bias", False)
        outputs = 7 * inner * (2 if settings["form"] == "gated" else 1)
        weights = {
            "up": case.matrix(outputs, 72),
            "up_bias": case.weight(outputs) if has_bias else None,
            "down": case.matrix(7 * 72, inner),
            "down_bias": case.weight(7 * 72) if has_bias else None,
        }
        routing = {"x": x, "ids": ids, "shares": shares, "experts": 7}
        results.append(case.graph.add_op("routed_experts", 72, **routing, **weights, **settings))
    return results


def _gated_experts(case: OpCase) -> list[Node]:
    clamped = {"inner": 20, "kind": "quick_gelu", "limit": 1.5, "offset": 1.0, "has_bias": True}
    return _experts(case, {"inner": 64}, {"inner": 24, "kind": "gelu_tanh"}, clamped)


def _ungated_experts(case: OpCase) -> list[Node]:
    plain = {"inner": 40, "kind": "gelu", "form": "plain", "has_bias": True}
    return _experts(case, plain, {"inner": 20, "kind": "relu", "form": "squared"})


PRIMITIVE_CASES: dict[str, Callable[[OpCase], list[Node]]] = {
    "functions": _functions,
    "runs": _runs,
    "gated_experts": _gated_experts,
    "ungated_experts": _ungated_experts,
}
