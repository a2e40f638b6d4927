"""Measures a device's bandwidth with a graph of one op."""

from collections.abc import Callable
from typing import Any

import openvino as ov
from openvino import opset13

from aotpack.targets.bandwidth import copy_bandwidth

_COPIED_BYTES = 512 << 20
_COLUMNS = 1024


def measure_bandwidth(
    compile_model: Callable[[Any], Any], zeros: Callable[..., Any], dtype: Any
) -> float:
    """`zeros(dtype, shape)` makes a tensor on the device. `dtype` is the one that it computes in,
    so that no conversion is added."""
    shape = [_COPIED_BYTES // (dtype.size * _COLUMNS), _COLUMNS]
    x = opset13.parameter(shape, dtype)
    model = ov.Model([opset13.relu(x)], [x])
    # Only by name does a request take a tensor that is on a GPU.
    model.input().set_names({"source"})
    model.output().set_names({"target"})
    request = compile_model(model).create_infer_request()
    for name in ("source", "target"):
        request.set_tensor(name, zeros(dtype, shape))

    def copy(passes: int) -> None:
        for _ in range(passes):
            request.start_async()  # `infer` would copy the result to the host
            request.wait()

    return copy_bandwidth(_COPIED_BYTES, copy)
