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


def agrees(result: Any, expected: Tensor | tuple[Tensor, ...]) -> bool:
    if isinstance(expected, tuple):
        is_alike = isinstance(result, tuple) and len(result) == len(expected)
        return is_alike and all(map(agrees, result, expected))
    is_alike = isinstance(result, Tensor) and result.shape == expected.shape
    return is_alike and torch.allclose(result.float(), expected.float(), rtol=1e-5, atol=1e-5)
