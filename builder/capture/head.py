"""The head: pooled rows in, scores or projected embeddings out.

It runs once for a text and is small, so its weights stay float32 in every format.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

from torch import Tensor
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
    graph = capture("head", checkpoint, _classify, {"pooled": pooled})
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
