"""Rules for attention: the substitute's op, or the products and softmax that a layer spells out.

Scores are [..., heads, tokens, tokens], which no node can be. So what is done to them is noted, up
to their product with the values.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from aotpack.builder.capture.attention import ATTEND
from aotpack.builder.capture.biases import HIDDEN, Bias, decoder_settings, encoder_settings
from aotpack.builder.capture.layout import Layout, Result, as_matrix
from aotpack.builder.capture.rules import moves, pointwise
from aotpack.builder.capture.sized import Sized
from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import PAGING, Graph, value_of, width_of
from aotpack.builder.ops import PAGED_ATTENTIONS
from aotpack.builder.weights import Weight

aten = torch.ops.aten

_VIEWS = (aten.view, aten.reshape, aten._unsafe_view, aten.unsqueeze, aten.squeeze)
_SAME = {*moves.CASTS, aten.contiguous, aten.clone, aten.dropout}


@dataclass(frozen=True)
class Scores:
    q: Layout  # [..., heads, tokens, head_dim], as are the keys
    k: Layout
    scale: float = 1.0
    softcap: float = 0.0
    biases: tuple[Bias, ...] = ()
    sinks: Weight | None = None
    are_probabilities: bool = False


def is_across_tokens(x: Any, other: Any) -> bool:
    """Whether their product has a number for each pair of tokens."""
    if not all(isinstance(each, Layout) and len(each.shape) > 1 for each in (x, other)):
        return False
    tokens = torch.arange(x.rows)
    is_square = x.shape[-2] == other.shape[-1] == x.rows
    return is_square and bool(
        (x.row_numbers.mT == tokens).all() & (other.row_numbers == tokens).all()
    )


def takes_biases(op: Any) -> bool:
    return op in (ATTEND, aten.baddbmm.default)


def translate(graph: Graph, op: Any, result: Result, *args: Any, **kwargs: Any) -> Any:
    packet = getattr(op, "overloadpacket", None)
    if op is ATTEND:
        q, k, v, mask, bias, sinks, bounds, scale, softcap = args
        biases = tuple(Bias(_by_position(x)) for x in (mask, bias) if x is not None)
        if isinstance(sinks, Layout | Sized):
            raise UnsupportedModelError("its attention has sinks that differ from token to token")
        return _attend(graph, Scores(q, k, scale, softcap, biases, sinks), v, bounds)
    if packet is aten.baddbmm and is_across_tokens(*args[1:]):
        bias, q, k = args
        biases = (Bias(_by_position(bias), factor=kwargs.get("beta", 1)),)
        return Scores(q, k.viewed(k.indices.mT), kwargs.get("alpha", 1), biases=biases)
    scores = next((x for x in args if isinstance(x, Scores)), None)
    if scores and (followed := _follow(graph, scores, packet, result, args, kwargs)):
        return followed
    raise UnsupportedModelError(f"it mixes tokens in a way that attention does not ({op})")


def _follow(
    graph: Graph, scores: Scores, packet: Any, result: Result, args: Any, kwargs: Any
) -> Any:
    others = [x for x in args if x is not scores]
    is_square = result.shape[-2:] == (scores.q.rows,) * 2
    if packet in _SAME or (packet in _VIEWS and is_square):
        return scores if result.dtype == torch.float32 else None
    if scores.are_probabilities:
        if packet not in (aten.matmul, aten.bmm) or args[0] is not scores:
            return None
        attended = _attend(graph, scores, args[1], None)
        return attended.viewed(attended.indices.transpose(1, 2).reshape(result.shape))
    if packet in (aten.softmax, aten._softmax) and args[1] in (-1, len(result.shape) - 1):
        return replace(scores, are_probabilities=True)
    if kwargs or len(others) != len(args) - 1:
        return None
    if packet is aten.mul or (packet is aten.div and args[0] is scores):
        if scores.biases or (number := _number(others[0])) is None:
            return None
        return replace(scores, scale=scores.scale * (number if packet is aten.mul else 1 / number))
    if packet is aten.add:
        return replace(scores, biases=(*scores.biases, Bias(_by_position(others[0]))))
    is_hiding = bool(others) and (_number(others[-1]) or 0) <= HIDDEN
    if is_hiding and packet in (aten.max, aten.maximum):
        return scores
    if is_hiding and (packet is aten.masked_fill or (packet is aten.where and args[1] is scores)):
        bias = Bias(_by_position(others[0]), hides_where=packet is aten.masked_fill)
        return replace(scores, biases=(*scores.biases, bias))
    return None


def _number(x: Any) -> float | None:
    if isinstance(x, Weight) and torch.Size(x.shape).numel() == 1 and not x.parameter:
        return float(x.values())
    return x if isinstance(x, int | float) else None


def _by_position(bias: Any) -> Sized:
    if not isinstance(bias, Sized):
        raise UnsupportedModelError("its attention has a mask or a bias that depends on the tokens")
    return bias


def _attend(graph: Graph, scores: Scores, v: Layout, bounds: Layout | None) -> Layout:
    """Gives [1, tokens, heads, width of a value]."""
    inputs = {node.name: node for node in graph.inputs}
    head_dim, value_dim = max(scores.q.shape[-1], v.shape[-1]), v.shape[-1]
    q = _heads(scores.q, head_dim)
    heads = q.shape[1] // head_dim
    if scores.q.shape[-1] < head_dim:
        is_real = (torch.arange(head_dim) < scores.q.shape[-1]).repeat(heads).float()
        q = pointwise.apply(graph, "mul", q, Weight.of("head_padding", is_real))
    operands = {"q": q, "k": _heads(scores.k, head_dim), "v": _heads(v, head_dim)}
    arguments: dict[str, Any] = {name: as_matrix(graph, x).node for name, x in operands.items()}
    longest = value_of(inputs["positions"]).limit if "positions" in inputs else None
    if "cache" in inputs:
        window, is_two_way, extras = decoder_settings(scores.biases, heads, longest)
        name = "two_way_paged_attention" if is_two_way else "paged_attention"
        extras["sinks"] = scores.sinks and scores.sinks.reshaped((heads,))
        arguments |= {key: inputs[key] for key in ("cache", *PAGING)}
        arguments |= {"layer": len(graph.calls(*PAGED_ATTENTIONS)), "head_dim": head_dim}
        arguments |= {"scale": scores.scale, "window": window, "softcap": scores.softcap}
        if is_two_way:
            if any(extras.values()):
                raise UnsupportedModelError("its images attend both ways, with sinks or a bias")
            arguments["lookahead"] = inputs["lookahead"]
    elif "cu_seqlens" in inputs and not scores.softcap and not scores.sinks:
        name, extras = "mm_encoder_attention", encoder_settings(scores.biases, heads, longest)
        arguments["cu_seqlens"] = bounds.node if bounds else inputs["cu_seqlens"]
        arguments |= {"head_dim": head_dim, "scale": scores.scale}
    else:
        raise UnsupportedModelError("its attention has sinks or a soft cap, and is not causal")
    if any(extras.values()):
        name, arguments = f"biased_{name.removeprefix('mm_')}", arguments | extras
    node = graph.add_op(name, heads * head_dim, **arguments)
    indices = torch.arange(q.rows * width_of(node)).view(1, q.rows, heads, head_dim)
    return Layout(node, q.rows, indices[..., :value_dim])


def _heads(x: Layout, head_dim: int) -> Layout:
    """As [tokens, heads * head_dim]. A narrower head repeats its last column."""
    padded = x.indices[..., torch.arange(head_dim).clamp(max=x.shape[-1] - 1)]
    return x.viewed(padded.movedim(-2, 0).flatten(1))
