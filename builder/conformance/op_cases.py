"""A small graph for each op, with odd sizes, and the inputs to run it on."""

from collections.abc import Callable

import torch
from torch.fx import Node

from aotpack.builder.conformance.attention_cases import (
    ATTENTION_CASES,
    BIASED_ATTENTION_CASES,
    TWO_WAY_CASES,
)
from aotpack.builder.conformance.op_case import OpCase
from aotpack.builder.conformance.primitive_cases import PRIMITIVE_CASES
from aotpack.builder.conformance.recurrent_cases import RECURRENT_CASES
from aotpack.builder.ops import ACTIVATIONS
from aotpack.builder.weights import Weight


def _products(case: OpCase) -> list[Node]:
    op, x, wide = case.graph.add_op, case.floats("x", 70), case.floats("wide", 192)
    gated = op("gated_activation", 21, x=case.linear(x, 42, 70, bias=True), kind="silu")
    return [
        case.linear(x, 33, 70, bias=True),
        case.linear(wide, 64, 192, bias=False),
        case.linear(case.graph.add_columns(wide, 5, 8), 1, 3, bias=False),
        case.linear(x, 17, 70, bias=True, op="patch_conv"),
        op("activation", 19, x=case.linear(x, 19, 70, bias=True), kind="gelu"),
        op("add", 70, x=x, other=case.linear(gated, 70, 21, bias=False)),
    ]


def _lookups(case: OpCase) -> list[Node]:
    op, ids, taps = case.graph.add_op, case.integers("ids", 1, 75), case.integers("taps", 4, 36)
    shares = case.floats("shares", 4)
    return [
        op("embedding", 70, ids=ids, weight=case.matrix(75, 70)),
        op("embedding_bag", 21, ids=taps, shares=shares, table=case.weight(36, 21)),
    ]


def _norms(case: OpCase) -> list[Node]:
    op, x, small = case.graph.add_op, case.floats("x", 60), case.floats("small", 60, spread=0.1)
    return [
        op("rms_norm", 60, x=small, weight=case.weight(60), epsilon=1e-2),
        op("rms_norm", 60, x=x, weight=case.weight(20), epsilon=1e-6),
        op("layer_norm", 60, x=small, weight=case.weight(60), bias=case.weight(60), epsilon=1e-2),
        op("layer_norm", 60, x=x, weight=case.weight(12), bias=None, epsilon=1e-6),
    ]


def _pointwise(case: OpCase) -> list[Node]:
    op, x, y = case.graph.add_op, case.floats("x", 38, spread=3), case.floats("y", 38, spread=60)
    return [
        *(op("activation", 38, x=z, kind=kind) for kind in ACTIVATIONS for z in (x, y)),
        op("gated_activation", 19, x=x, kind="gelu_tanh"),
        *(
            op(name, 38, x=x, other=other)
            for name in ("add", "mul")
            for other in (y, case.weight(38))
        ),
    ]


def _rows(case: OpCase) -> list[Node]:
    graph, x, source = case.graph, case.floats("x", 19), case.floats("source", 19)
    patches = case.floats("patches", 10, multiple=4)
    chosen, each = case.integers("chosen", 1, None, "outputs"), case.integers("each", 1, None)
    return [
        graph.add_columns(x, 3, 11),
        graph.add_op("select_rows", 19, x=x, indices=chosen),
        graph.add_op("replace_rows", 19, x=x, source=source, indices=each),
        graph.add_regroup(patches, 40),
        graph.add_regroup(graph.add_columns(patches, 1, 8), 28),
    ]


def _rotary(case: OpCase) -> list[Node]:
    op, x, positions = case.graph.add_op, case.floats("x", 120), case.integers("positions", 3, 900)
    results = []
    for head_dim, pairs in ((40, 20), (24, 5)):
        on_one_axis = torch.arange(pairs) % 3 == torch.arange(3)[:, None]
        frequencies = Weight.of(f"frequencies.{pairs}", on_one_axis * torch.logspace(0, -3, pairs))
        table = op(
            "rotary_table", 2 * pairs, positions=positions, frequencies=frequencies, scale=1.2
        )
        normed = op("rms_norm", 120, x=x, weight=case.weight(head_dim), epsilon=0.1)
        results.append(table)
        for heads in (x, normed):
            results.append(op("apply_rotary_emb", 120, x=heads, table=table, head_dim=head_dim))
    return results


def _experts(case: OpCase) -> list[Node]:
    x, logits = case.floats("x", 72), case.floats("router_logits", 7)
    return [
        case.graph.add_op(
            "fused_moe",
            72,
            x=x,
            router_logits=logits,
            gate_up=case.matrix(7 * 2 * inner, 72),
            down=case.matrix(7 * 72, inner),
            top_k=top_k,
            normalize=normalize,
            kind="silu",
        )
        for inner, top_k, normalize in ((20, 2, True), (64, 3, False))
    ]


CASES: dict[str, Callable[[OpCase], list[Node]]] = {
    "products": _products,
    "lookups": _lookups,
    "norms": _norms,
    "pointwise": _pointwise,
    "rows": _rows,
    "rotary": _rotary,
    "experts": _experts,
    **ATTENTION_CASES,
}
# A target may lack the ops of these, and then refuses only the models that use them.
OPTIONAL_CASES = PRIMITIVE_CASES | BIASED_ATTENTION_CASES | TWO_WAY_CASES | RECURRENT_CASES


def make_case(name: str, weights: str) -> OpCase:
    case = OpCase(name, weights)
    case.graph.output((CASES | OPTIONAL_CASES)[name](case))
    return case
