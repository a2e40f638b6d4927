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
            for path, module in model.named_modules() if variant.largest_activation else ():
                hooks.enter_context(module.register_forward_hook(partial(_check, variant, path)))
        yield


def _check(variant: Variant, path: str, module: nn.Module, inputs: Any, output: Any) -> None:
    result = output[0] if isinstance(output, tuple) else output
    if not isinstance(result, Tensor) or not result.is_floating_point() or not result.numel():
        return
    assert variant.largest_activation
    if (largest := float(result.abs().max())) > variant.largest_activation:
        raise VerificationError(
            f"verification failed: layer {path} gives values up to {largest:.3g}, and variant "
            f"{variant.name} overflows above {variant.largest_activation:g}. Use --weights f32."
        )
