"""Runs a model's graph in PyTorch on texts of equal length: fast, roughly, and differentiably."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from aotpack.builder import ops
from aotpack.builder.graph import (
    Graph,
    arguments_of,
    op_name,
    op_of,
    state_shape_of,
    weight_of,
    width_of,
)
from aotpack.builder.quantization.calibration.linalg import FAST, FAST_FORMAT
from aotpack.builder.quantization.calibration.offload import Offloader
from aotpack.builder.quantization.calibration.texts import Texts
from aotpack.builder.weights import Matrix, Weight

Values = dict[fx.Node, Tensor]
# For an attention, [2, texts, KV heads, tokens, head_dim]. For a recurrent op, its state.
Cache = Mapping[fx.Node, Tensor]


class Interpreter:
    def __init__(self, graph: Graph, store: Offloader, has_long_rope: bool = False) -> None:
        self.graph = graph
        self.store = store
        self.calls = graph.calls()
        self._inputs = {node.name: node for node in graph.inputs}
        self._has_long_rope = has_long_rope
        self._weights: dict[Weight | Matrix, Tensor] = {}
        last_users = {operand: node for node in self.calls for operand in node.all_input_nodes}
        kept = {*graph.inputs, *graph.outputs}
        self._spent = {
            node: [x for x in node.all_input_nodes if last_users[x] is node and x not in kept]
            for node in self.calls
        }

    def weight(self, node: fx.Node) -> Tensor:
        """Unrounded, whatever format the graph gives it."""
        weight = _unrounded(node)
        if weight not in self._weights:
            is_matrix = isinstance(weight, Matrix)
            self._weights[weight] = (
                self.store.keep(weight.encoded().values) if is_matrix else weight.values()
            )
        return self._weights[weight]

    def unload(self, node: fx.Node) -> None:
        """Drops the op's weights."""
        for operand in node.all_input_nodes:
            if operand.op == "get_attr":
                self._weights.pop(_unrounded(operand), None)

    def inputs(self, texts: Texts, start: int = 0, last_row_only: bool = False) -> Values:
        """For tokens that follow `start` others in each text."""
        count, rows = texts.ids.shape[1], torch.arange(texts.ids.numel())[:, None]
        bounds = torch.arange(len(texts) + 1)[:, None] * count
        axes = torch.ones(width_of(self._inputs["positions"]), dtype=torch.int64)
        axes[-1] = not self._has_long_rope  # LongRoPE's second axis is 0 in short texts
        known = {
            "token_ids": texts.ids.reshape(-1, 1),
            "positions": (start + rows % count) * axes,
            "output_rows": rows[-1:] if last_row_only else rows,
            "query_starts": bounds,
            "cu_seqlens": bounds,
            "context_lengths": torch.full((len(texts), 1), start + count),
            "state_slots": torch.arange(len(texts))[:, None],
            "image_rows": torch.zeros_like(rows),
            "lookahead": torch.zeros_like(rows),
            "token_types": torch.zeros_like(rows),
        }
        known |= {name: known[name] + x.flatten(0, 1) for name, x in texts.added.items()}
        if texts.image_features is not None:
            known["image_features"] = texts.image_features
        elif features := self._inputs.get("image_features"):
            known["image_features"] = torch.zeros(1, width_of(features))
        return {node: known.get(name, torch.empty(0)) for name, node in self._inputs.items()}

    def new_cache(self, texts: int, length: int) -> Cache:
        stateful = self.graph.stateful_calls()
        cache = {
            node: self.store.zeros(_state_shape(node, texts), torch.float32) for node in stateful
        }
        for node in self.graph.calls(*ops.PAGED_ATTENTIONS):
            arguments = arguments_of(node)
            head_dim = arguments["head_dim"]
            shape = (2, texts, width_of(arguments["k"]) // head_dim, length, head_dim)
            cache[node] = self.store.zeros(shape, FAST)
        return cache

    def run(
        self,
        values: Values,
        cache: Cache | None = None,
        watch: Callable[[fx.Node, Values], None] | None = None,
    ) -> Tensor:
        """The outputs, side by side. `watch` sees each result while its operands remain."""
        for node in self.calls:
            values[node] = self.call(node, values, cache)
            if watch:
                watch(node, values)
            self.forget(node, values)
        first, *others = (values[node] for node in self.graph.outputs)
        return torch.cat([first, *others], dim=1) if others else first

    def call(
        self,
        node: fx.Node,
        values: Values,
        cache: Cache | None = None,
        instead: Mapping[fx.Node, Tensor] | None = None,
    ) -> Tensor:
        """One op. `instead` replaces some of its weights."""
        name, op = str(op_name(node)), op_of(node)

        def fetch(operand: fx.Node) -> Tensor:
            if operand.op == "get_attr":
                return instead[operand] if instead and operand in instead else self.weight(operand)
            value = values[operand]  # most ops get float32, which the residual stream needs
            return value.float() if value.dtype == FAST and not op.any_float else value

        arguments: Any = {
            k: fetch(v) if isinstance(v, fx.Node) else v for k, v in node.kwargs.items()
        }
        if name in ops.PAGED_ATTENTIONS:
            return _attention(cache[node] if cache else None, **arguments)
        if name in ops.EXPERTS:  # the ids and the shares stay float32
            dtype = arguments["down"].dtype
            arguments |= {key: arguments[key].to(dtype) for key in ("x", *op.matrices)}
        if name in ("pointwise", "mul") and torch.is_grad_enabled():
            arguments |= _with_finite_gradients(arguments)
        body = _BODIES.get(name) or op.body
        if op.state_shape:
            shape = _state_shape(node, len(arguments["state_slots"]))
            arguments |= {"state": cache[node] if cache else torch.zeros(shape), "layer": 0}
            if torch.is_grad_enabled():  # which would keep every token's state in every layer
                body = partial(checkpoint, body, use_reentrant=False)
        result: Tensor = body(**arguments)
        return result

    def forget(self, node: fx.Node, values: Values) -> None:
        """Drops the operands that nothing after `node` needs."""
        for operand in self._spent[node]:
            values.pop(operand, None)


def _unrounded(node: fx.Node) -> Any:
    """A matrix that the package keeps in float32 may meet positions, or choose experts."""
    weight = weight_of(node)
    is_rounded = isinstance(weight, Matrix) and weight.format != "f32"
    return Matrix(weight.parts, FAST_FORMAT) if is_rounded else weight


def _state_shape(node: fx.Node, texts: int) -> tuple[int, ...]:
    return 1, texts, math.prod(state_shape_of(node))


def _embedding(ids: Tensor, weight: Tensor) -> Tensor:
    return weight[ids[:, 0]].float()


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = x.to(weight.dtype) @ weight.T
    return result if bias is None else result + bias


def _with_finite_gradients(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """The branch that `where` drops may be infinite, and its gradient of 0 then becomes a NaN.

    Each operand gets a view of its own, so that the NaN is cleared before any sum takes it in.
    """
    tensors = {key: x for key, x in arguments.items() if isinstance(x, Tensor)}
    shape = torch.broadcast_shapes(*(x.shape for x in tensors.values()))
    views = {key: x.expand(shape) for key, x in tensors.items() if x.requires_grad}
    for view in views.values():
        view.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
    return views


def _attention(
    cache: Tensor | None,
    /,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    context_lengths: Tensor,
    head_dim: int,
    scale: float,
    window: int,
    softcap: float,
    chunk: int = 0,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    lookahead: Tensor | None = None,
    **_: Any,
) -> Tensor:
    texts, length = len(context_lengths), int(context_lengths[0])
    count = len(q) // texts
    q, k, v = (x.to(FAST).reshape(texts, count, -1, head_dim).transpose(1, 2) for x in (q, k, v))
    if cache is not None:
        cache[:, :, :, length - count : length] = torch.stack([k, v])
        k, v = cache[:, :, :, :length]
    ahead = 0 if lookahead is None else lookahead.view(texts, 1, count, 1)
    positions = torch.arange(length - count, length)
    bias = ops.causal_bias(positions, length, window, chunk, slopes, ahead)
    # The heads that share a KV head are more rows of it.
    rows = q.reshape(texts, k.shape[1], -1, head_dim)
    if softcap or slopes is not None or sinks is not None:
        scores = (rows @ k.mT).float().view(texts, -1, count, length) * scale
        scores = (torch.tanh(scores / softcap) * softcap if softcap else scores) + bias
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(texts, -1, count, 1)], dim=-1)
        weights = scores.softmax(dim=-1)[..., :length].to(FAST)
        result = weights.reshape(texts, k.shape[1], -1, length) @ v
    else:
        visible = bias.isfinite().tile(q.shape[1] // k.shape[1], 1)
        result = functional.scaled_dot_product_attention(rows, k, v, visible, scale=scale)
    return result.reshape(q.shape).transpose(1, 2).reshape(texts * count, -1)


def _encoder_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, head_dim: int, scale: float
) -> Tensor:
    """The op's reference holds all of a picture's scores, in fresh memory for each layer."""
    attend = partial(functional.scaled_dot_product_attention, scale=scale, enable_gqa=True)
    lengths = cu_seqlens[:, 0].diff().tolist()
    heads = (x.to(FAST).reshape(1, len(x), -1, head_dim).transpose(1, 2) for x in (q, k, v))
    texts = zip(*(x.split(lengths, dim=2) for x in heads), strict=True)
    return torch.cat([attend(*text) for text in texts], dim=2)[0].transpose(0, 1).flatten(1)


_BODIES: dict[str, Callable[..., Tensor]] = {
    "embedding": _embedding,
    "linear": _linear,
    "patch_conv": _linear,
    "mm_encoder_attention": _encoder_attention,
}
