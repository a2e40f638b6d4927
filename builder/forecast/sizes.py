"""The bytes that a model takes, read from its graphs. A target's padding is left out."""

import math
from collections.abc import Mapping
from dataclasses import replace

from aotpack.builder.graph import Graph, arguments_of, state_shape_of, weight_of, width_of
from aotpack.builder.lowering.backend import Backend
from aotpack.builder.ops import PAGED_ATTENTIONS
from aotpack.builder.quantization.formats import FLOAT_FORMATS, FORMAT_BITS, group_size
from aotpack.builder.weights import Matrix, Weight

_FLOAT_BYTES, _SCALE_BYTES = 4, 2


def weight_bytes(graphs: Mapping[str, Graph], widened: float) -> int:
    """Tied matrices are equal, and so count once. `widened` is the share of the int4 weights that
    calibration will make int8."""
    weights = {weight_of(node) for graph in graphs.values() for node in graph.weights()}
    narrow = (x for x in weights if isinstance(x, Matrix) and x.format == "int4")
    growth = sum(
        _bytes_of(replace(x, format="int8", centered=False)) - _bytes_of(x) for x in narrow
    )
    return sum(map(_bytes_of, weights)) + round(widened * growth)


def cache_bytes_per_token(graphs: Mapping[str, Graph], backend: Backend, weights: str) -> int:
    """Unless the target says, each layer is taken to keep its own keys and values."""
    if ask_the_target := getattr(backend.compiler, "cache_bytes_per_token", None):
        return int(ask_the_target(graphs))
    calls = (arguments_of(n) for graph in graphs.values() for n in graph.calls(*PAGED_ATTENTIONS))
    widths = {call["layer"]: width_of(call["k"]) + width_of(call["v"]) for call in calls}
    usual_bits = 32 if weights == "f32" else 16
    bits = FORMAT_BITS.get(str(backend.options.get("kv_cache_dtype")), usual_bits)
    return sum(widths.values()) * bits // 8


def state_bytes(graphs: Mapping[str, Graph]) -> int:
    """Of the recurrent layers, for one request."""
    calls = (node for graph in graphs.values() for node in graph.stateful_calls())
    return sum(math.prod(state_shape_of(node)) for node in calls) * _FLOAT_BYTES


def _bytes_of(weight: Weight | Matrix) -> int:
    if not isinstance(weight, Matrix):
        return math.prod(weight.shape) * _FLOAT_BYTES
    (outputs, inputs), bits = weight.shape, FORMAT_BITS[weight.format]
    if weight.format in FLOAT_FORMATS:
        return outputs * inputs * bits // 8
    group = group_size(weight.centered)
    if weight.rotated and weight.format == "int8":
        return outputs * (-(-inputs // group) * group + _FLOAT_BYTES)
    return outputs * -(-inputs // group) * (group * bits // 8 + _SCALE_BYTES)
