"""The head: pooled rows in, scores or projected embeddings out.

It runs once for a text and is small, so its weights stay float32 in every format.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from aotpack.builder.capture.export import capture
from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.graph import Graph, Rows, Value, weight_of, width_of
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.task import Dense
from aotpack.builder.weights import Matrix


def capture_head(checkpoint: Checkpoint, width: int) -> Graph | None:
    """None where the pooled rows are the result."""
    assert checkpoint.pooling
    pooled = Value(Rows("rows"), width)
    if checkpoint.pooling.task == "embed":
        layers = checkpoint.pooling.dense_layers
        return _dense_graph(layers, pooled) if layers else None
    tokens = checkpoint.pooling.score_tokens
    call = partial(_score_by_logits, tokens) if tokens else _classify
    graph = capture("head", checkpoint, call, {"pooled": pooled})
    for node in graph.weights():
        if isinstance(matrix := weight_of(node), Matrix):
            node.meta["weight"] = Matrix(tuple(replace(p, parameter=None) for p in matrix.parts))
    return graph


def _classify(model: Any, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    """To the model, each pooled row is a text of one token that its body has already seen."""
    if isinstance(model, GenericForSequenceClassification):  # which picks its row after scoring
        return [model.score(inputs["pooled"])]
    body, hidden = model.base_model, inputs["pooled"][:, None]
    pooled = body.pooler(hidden) if getattr(body, "pooler", None) else None
    if pooled is not None and pooled.ndim != 2:
        raise UnsupportedModelError("its pooler is not one that picks a token")
    output = BaseModelOutputWithPoolingAndCrossAttentions(hidden, pooled)
    with mock.patch.object(body, "forward", lambda *_, **__: output):
        return [model().logits]


def _score_by_logits(
    tokens: Sequence[int], model: Any, inputs: Mapping[str, Tensor]
) -> list[Tensor]:
    """The model's head keeps only these tokens' rows. Its own code then scales or caps them."""
    head = model.get_output_embeddings()

    def of_tokens(x: Tensor) -> Tensor:
        rows = (slice(token, token + 1) for token in tokens)
        parts = ((head.weight[row], None if head.bias is None else head.bias[row]) for row in rows)
        return torch.cat([functional.linear(x, *part) for part in parts], dim=-1)

    output = _OnlyHidden(inputs["pooled"][None])
    with (
        mock.patch.object(model.base_model, "forward", lambda *_, **__: output),
        mock.patch.object(head, "forward", of_tokens),
    ):
        logits = model().logits[0]
    return [logits[:, :1] - logits[:, 1:] if len(tokens) > 1 else logits]


class _OnlyHidden:
    """A body's output, whatever other fields its family has."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None


def _dense_graph(layers: Sequence[Dense], pooled: Value) -> Graph:
    graph = Graph()
    x = graph.add_input("pooled", pooled)
    for weight, bias, activation in layers:
        outputs, inputs = weight.shape
        if inputs != width_of(x):
            raise BuildError(f"{weight.name} takes {inputs} features, and gets {width_of(x)}")
        x = graph.add_op("linear", outputs, x=x, weight=Matrix((weight,)), bias=bias)
        if activation:
            x = graph.add_op("activation", outputs, x=x, kind=activation)
    graph.output([x])
    return graph
