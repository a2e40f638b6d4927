"""Finds the overflow that a variant's check route is too wide to show."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from aotpack.builder.compiler import Variant
from aotpack.builder.errors import VerificationError


@contextmanager
def refusing_overflow(model: nn.Module, variants: Sequence[Variant]) -> Iterator[None]:
    """While it lasts, a layer of `model` raises if a variant could not hold its result."""
    with ExitStack() as hooks:
        for variant in variants:
            if not variant.largest_activation:
                continue
            for path, module in model.named_modules():
                check = partial(_check, variant.name, variant.largest_activation, path)
                hooks.enter_context(module.register_forward_hook(check))
        yield


def _check(variant: str, limit: float, path: str, module: nn.Module, _: Any, output: Any) -> None:
    result = output[0] if isinstance(output, tuple) else output
    if not isinstance(result, Tensor) or not result.is_floating_point() or not result.numel():
        return
    if (largest := float(result.abs().max())) > limit:
        raise VerificationError(
            f"verification failed: layer {path} gives values up to {largest:.3g}, and variant "
            f"{variant} overflows above {limit:g}. Use --weights f32."
        )
