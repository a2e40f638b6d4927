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
