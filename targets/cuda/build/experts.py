"""Mixtures of experts, on MoE and QMoE. Those choose and weigh experts by a softmax of their own.

QMoE's schema has an input `router_weights`, but its CUDA kernel ignores it for int8 and int4.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import weight_of, width_of
from aotpack.builder.lowering.weight_file import Slot, in_whole_groups, round_up
from aotpack.builder.quantization.formats import FORMAT_BITS, GROUP
from aotpack.targets.cuda.build.emitter import FUSED, Emitter, Value
from aotpack.targets.cuda.build.matrices import as_bytes, level_slots
from aotpack.targets.cuda.build.primitives import largest, nearest_places

# For each form, the kernel's name for each kind of activation.
_ACTIVATIONS = {
    "gated": {"silu": "swiglu", "quick_gelu": "swiglu", "gelu_tanh": "geglu"},
    # Which of GELU's forms it computes depends on the GPU. They differ by less than 0.0005.
    "plain": {"silu": "silu", "relu": "relu", "gelu": "gelu", "gelu_tanh": "gelu"},
    "squared": {"relu": "relu2"},
}
_UNCHOSEN = -1e4  # a logit whose softmax is zero


class _Experts(NamedTuple):
    """The arguments of `routed_experts` that do not route."""

    experts: int
    up: Node
    down: Node
    kind: str
    up_bias: Node | None = None
    down_bias: Node | None = None
    form: str = "gated"
    limit: float = 0
    offset: float = 0


def routed_experts(g: Emitter, node: Node, x: Node, ids: Node, shares: Node, **op: Any) -> Value:
    """No softmax gives shares of any sign or sum. So each of a row's choices becomes a row of its
    own, with one expert and a share of 1, and the true shares blend the results."""
    layer, choices, width = _Experts(**op), width_of(ids), width_of(node)
    only_one = g.constant(np.where(np.eye(layer.experts), 0, _UNCHOSEN), g.dtype)
    logits = g.op("Gather", only_one, g.reshape(nearest_places(g, ids, layer.experts), -1))
    copies = g.reshape(g.op("Tile", g.value(x), g.constant([1, choices])), -1, width)
    results = g.reshape(_mixture(g, layer, copies, logits, 1, width), -1, choices, width)
    return g.reshape(g.op("MatMul", g.reshape(g.value(shares), 0, 1, -1), results), -1, width)


def fused_moe(g: Emitter, node: Node, x: Node, gate_up: Node, down: Node, **op: Any) -> Value:
    """The kernel's own softmax takes fewer launches than the primitives would."""
    layer = _Experts(width_of(op["router_logits"]), gate_up, down, op["kind"])
    logits, top_k = g.value(op["router_logits"], torch.float32), op["top_k"]
    chosen = g.cast(_only_chosen(g, logits, top_k), g.dtype)
    mixed = _mixture(g, layer, g.value(x), chosen, top_k, width_of(node))
    if op["normalize"]:
        return mixed
    shares, _ = largest(g, g.op("Softmax", logits), top_k)
    return g.op("Mul", mixed, g.cast(g.op("ReduceSum", shares, g.constant([1])), g.dtype))


def _only_chosen(g: Emitter, logits: Value, top_k: int) -> Value:
    """Chooses in float32. The kernel takes 16-bit logits, whose ties would pick other experts."""
    chosen, _ = largest(g, logits, top_k)
    unchosen = g.op("Less", logits, g.columns(chosen, top_k - 1, top_k), dtype=torch.bool)
    shifted = g.op("Sub", logits, g.columns(chosen, 0, 1))
    return g.op("Where", unchosen, g.constant(_UNCHOSEN, logits.dtype), shifted, dtype=logits.dtype)


def _mixture(g: Emitter, layer: _Experts, x: Value, logits: Value, top_k: int, width: int) -> Value:
    """Blends each row's `top_k` experts by shares that sum to 1."""
    attributes = {"k": top_k, "normalize_routing_weights": 1, **_activation(layer)}
    inner, down_format = weight_of(layer.down).shape[1], weight_of(layer.down).format
    formats = {weight_of(layer.up).format, down_format}
    is_quantized = formats in ({"int8"}, {"int4"})
    # A byte holds two groups' zero points, and the CUDA kernel misreads a row that ends in half.
    multiple = 2 * GROUP if formats == {"int4"} else GROUP
    up_rows = _Rows(layer.experts, 2 if layer.form == "gated" else 1, inner, multiple)
    down_rows = _Rows(layer.experts, 1, width, multiple)
    up = _matrices(g, layer.up, up_rows, is_quantized)
    down = _matrices(g, layer.down, down_rows, is_quantized)
    weights = [*up[:2], _biases(g, layer.up_bias, up_rows)]
    weights += [*down[:2], _biases(g, layer.down_bias, down_rows)]
    if is_quantized:
        weights += [None, None, None, *up[2:], *down[2:]]  # no third matrix, and any zero points
        bits = FORMAT_BITS[down_format]
        attributes |= {"expert_weight_bits": bits, "block_size": GROUP, "weights_prepacked": 0}
    padded = g.resized(x, width, round_up(width, multiple))
    op_type = "QMoE" if is_quantized else "MoE"
    mixed = g.op(op_type, padded, logits, *weights, domain=FUSED, **attributes)
    return g.resized(mixed, round_up(width, multiple), width)


def _activation(layer: _Experts) -> dict[str, Any]:
    """The kernel's attributes for what lies between the two matrices."""
    kinds = _ACTIVATIONS[layer.form]
    if layer.kind not in kinds:
        verb = {"gated": "gated", "plain": "activated", "squared": "activated, then squared,"}
        raise UnsupportedModelError(
            f"the cuda target takes experts {verb[layer.form]} by {' or '.join(kinds)}, "
            f"not by {layer.kind}"
        )
    attributes: dict[str, Any] = {"activation_type": kinds[layer.kind]}
    if layer.form != "gated":
        return attributes
    if kinds[layer.kind] != "swiglu" and (layer.limit or layer.offset):
        raise UnsupportedModelError(
            f"the cuda target cannot clamp or offset experts that are gated by {layer.kind}"
        )
    if layer.limit:
        attributes["swiglu_limit"] = float(layer.limit)
    return attributes | {
        "activation_alpha": 1.702 if layer.kind == "quick_gelu" else 1.0,
        "activation_beta": float(layer.offset),
        "swiglu_fusion": 1,
    }


class _Rows(NamedTuple):
    """Of stacked matrices, or biases. There are two `halves` if the first is gates."""

    experts: int
    halves: int
    outputs: int
    multiple: int  # that outputs and inputs are padded to

    @property
    def stored_shape(self) -> tuple[int, int]:
        return self.experts, self.halves * round_up(self.outputs, self.multiple)

    def arranged(self, x: Tensor, columns: int) -> Tensor:
        """Pads it to that many columns, and puts each gate's row beside its up's."""
        stacked = x.reshape(self.experts, self.halves, self.outputs, -1)
        padding = (0, columns - stacked.shape[-1], 0, -self.outputs % self.multiple)
        return functional.pad(stacked, padding).transpose(1, 2)


def _matrices(g: Emitter, weight: Node, rows: _Rows, is_quantized: bool) -> list[Value]:
    """Floats, or else levels, scales and any zero points."""
    matrix = weight_of(weight)
    columns = round_up(matrix.shape[1], rows.multiple)

    def read() -> Sequence[Tensor]:
        encoded = matrix.encoded()
        if is_quantized:
            levels, *by_group = in_whole_groups(encoded)
            by_group = [rows.arranged(part, columns // GROUP) for part in by_group]
            return as_bytes(rows.arranged(levels, columns), *by_group)
        values = encoded.values if encoded.scales is None else encoded.decode()
        return [rows.arranged(values, columns)]

    slots = [Slot(matrix.name, g.dtype, (*rows.stored_shape, columns))]
    if is_quantized:
        slots = level_slots(g, matrix, rows.stored_shape, columns // GROUP)
    return g.stored((matrix, rows), slots, read)


def _biases(g: Emitter, bias: Node | None, rows: _Rows) -> Value | None:
    if not bias:
        return None
    weight = weight_of(bias)
    slot = Slot(weight.name, g.dtype, rows.stored_shape)
    return g.stored((weight, rows), [slot], lambda: [rows.arranged(weight.values(), 1)])[0]
