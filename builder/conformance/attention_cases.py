"""The cases of attention, over steps that share a cache."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Node

from aotpack.builder.conformance.op_case import CACHE_TOKENS, Inputs, OpCase, column
from aotpack.builder.graph import PAGING, Rows, Value, width_of
from aotpack.builder.weights import Weight

_STEPS = ({0: 1}, {0: 70, 1: 5}, {2: 131, 0: 1, 1: 28}, {0: 1, 1: 1, 2: 1}, {2: 140}, {2: 1})


def _encoder_inputs(case: OpCase) -> dict[str, Any]:
    inputs = {name: case.floats(name, 72) for name in "qkv"}
    bounds = case.graph.add_input("cu_seqlens", Value(Rows("bounds"), 1, "int32"))
    case.steps = lambda _: [
        case.draw(sum(lengths)) | {"cu_seqlens": column([0, *accumulate(lengths)])}
        for lengths in ([1], [4, 1, 17], [150, 64, 3])
    ]
    return {**inputs, "cu_seqlens": bounds, "scale": 0.3}


def _encoder_attention(case: OpCase) -> list[Node]:
    attend = partial(case.graph.add_op, "mm_encoder_attention", 72, **_encoder_inputs(case))
    return [attend(head_dim=24), attend(head_dim=72)]


def _biased_encoder_attention(case: OpCase) -> list[Node]:
    attend = partial(case.graph.add_op, "biased_encoder_attention", 72, **_encoder_inputs(case))
    return [
        attend(head_dim=24, window=9, bias=None),
        attend(head_dim=24, window=0, bias=case.weight(3, 41)),
        attend(head_dim=72, window=70, bias=case.weight(1, 299)),
    ]


def _paged_layers(
    case: OpCase, op: str, heads: int, kv_heads: int, head_dim: int, *layers: dict[str, Any]
) -> list[Node]:
    """The layers all have the same keys and values."""
    counts = {"q": heads, "k": kv_heads, "v": kv_heads}
    inputs = {name: case.floats(name, count * head_dim) for name, count in counts.items()}
    inputs |= {name: case.graph.add_input(name, value) for name, value in PAGING.items()}
    case.steps = lambda block_size: _paged_steps(case, block_size)
    usual: dict[str, Any] = {
        "head_dim": head_dim,
        "scale": 1.3 * head_dim**-0.5,
        "window": 0,
        "softcap": 0.0,
    }
    if op == "biased_paged_attention":
        usual |= {"chunk": 0, "slopes": None, "sinks": None}
    if op == "two_way_paged_attention":
        inputs["lookahead"] = case.graph.add_input("lookahead", Value(Rows("tokens"), 1, "int32"))
        case.steps = lambda block_size: list(map(_with_images, _paged_steps(case, block_size)))
    return [
        case.graph.add_op(op, width_of(inputs["q"]), **inputs, layer=layer, **usual | settings)
        for layer, settings in enumerate(layers)
    ]


def _paged_attention(case: OpCase, sizes: tuple[int, int, int]) -> list[Node]:
    return _paged_layers(case, "paged_attention", *sizes, {}, {"window": 37}, {"softcap": 1.5})


def _sinks(case: OpCase) -> list[Node]:
    sinks = Weight.of("sinks", torch.tensor([-3, 0, 1, 2.5, 6, 90]))
    layers: list[dict[str, Any]] = [{"sinks": sinks}, {"sinks": case.weight(6), "window": 37}]
    return _paged_layers(case, "biased_paged_attention", 6, 2, 24, *layers)


def _chunks_and_slopes(case: OpCase) -> list[Node]:
    slopes = Weight.of("slopes", 2 ** -torch.arange(1.0, 7))
    everything = {"slopes": slopes, "sinks": case.weight(6), "window": 37, "softcap": 1.5}
    layers = {"chunk": 50}, {"slopes": slopes}, everything | {"chunk": 128}
    return _paged_layers(case, "biased_paged_attention", 6, 2, 24, *layers)


def _two_way(case: OpCase) -> list[Node]:
    layers: list[dict[str, Any]] = [{}, {"window": 37}, {"window": 5, "softcap": 1.5}]
    return _paged_layers(case, "two_way_paged_attention", 6, 2, 24, *layers)


def _with_images(step: Inputs) -> Inputs:
    """A request's rows have a small image at their start, and a large one at their end."""
    lookahead = []
    for rows in step["query_starts"][:, 0].diff().tolist():
        small, large = rows // 9, rows * 3 // 4
        lookahead += [*range(small)[::-1], *[0] * (rows - small - large), *range(large)[::-1]]
    return step | {"lookahead": column(lookahead)}


def _paged_steps(case: OpCase, block_size: int) -> list[Inputs]:
    """Three requests on scattered blocks."""
    per_request = CACHE_TOKENS // block_size // 3
    tables = torch.arange(3 * per_request, dtype=torch.int32).flip(0).view(-1, 3).T
    steps = case.draw_steps(_STEPS, block_table=tables)
    for step in steps:  # as narrow as the engine's
        used = -(-int(step["context_lengths"].max()) // block_size)
        step["block_table"] = step["block_table"][:, :used]
    return steps


ATTENTION_CASES: dict[str, Callable[[OpCase], list[Node]]] = {
    "encoder_attention": _encoder_attention,
    "grouped_attention": partial(_paged_attention, sizes=(6, 2, 24)),
    "wide_attention": partial(_paged_attention, sizes=(1, 1, 80)),
}
BIASED_ATTENTION_CASES: dict[str, Callable[[OpCase], list[Node]]] = {
    "sinks": _sinks,
    "chunks_and_slopes": _chunks_and_slopes,
    "biased_encoder_attention": _biased_encoder_attention,
}
TWO_WAY_CASES: dict[str, Callable[[OpCase], list[Node]]] = {"two_way_attention": _two_way}
