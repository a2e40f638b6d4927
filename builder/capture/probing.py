"""For telling what a layer computes by running it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def attempt(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception:  # it takes other arguments or shapes, so it is some other layer
        return None


def agrees(result: Any, expected: Any) -> bool:
    if isinstance(expected, tuple):
        is_alike = isinstance(result, tuple) and len(result) == len(expected)
        return is_alike and all(map(agrees, result, expected))
    if not isinstance(result, Tensor) or not isinstance(expected, Tensor):
        return False
    is_alike = result.shape == expected.shape and result.is_complex() == expected.is_complex()
    return is_alike and torch.allclose(result.to(expected.dtype), expected, rtol=1e-5, atol=1e-5)
