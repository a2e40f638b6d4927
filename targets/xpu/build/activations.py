"""Each kind of activation in OpenVINO's ops."""

from collections.abc import Callable

import openvino.opset13 as ops

from aotpack.targets.xpu.build.emitter import Output, floats

ACTIVATIONS: dict[str, Callable[[Output], Output]] = {
    "silu": ops.swish,
    "gelu": lambda x: ops.gelu(x, "erf"),
    "gelu_tanh": lambda x: ops.gelu(x, "tanh"),
    "quick_gelu": lambda x: ops.swish(x, floats(1.702)),
    "relu": ops.relu,
    "sigmoid": ops.sigmoid,
    "tanh": ops.tanh,
}


def gated(x: Output, kind: str, limit: float = 0, offset: float = 0) -> Output:
    """The first half of each row gates the second. Only experts have a `limit` or an `offset`."""
    half = x.get_output_partial_shape(0)[1].get_length() // 2
    gate, up = ops.variadic_split(x, -1, [half, half]).outputs()
    if limit:
        gate, up = ops.minimum(gate, floats(limit)), ops.clamp(up, -limit, limit)
    return ops.multiply(ACTIVATIONS[kind](gate), ops.add(up, floats(offset)) if offset else up)
