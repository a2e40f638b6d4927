"""Finds the overflow that a variant's check route is too wide to show."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from aotpack.builder.compiler import Variant
from aotpack.builder.errors import VerificationError
from aotpack.builder.graph import Graph, weight_of
from aotpack.builder.weights import Matrix
from aotpack.runtime.targets import Array


@contextmanager
def refusing_overflow(
    model: Any, variants: Sequence[Variant], *, has_tower: bool
) -> Iterator[None]:
    """While it lasts, a layer of `model` raises if a variant could not hold its result.

    A tower is left to `refuse_tower_overflow`, as a package may scale its values down.
    """
    tower = set(model.get_encoder(modality="image").modules()) if has_tower else set()
    with ExitStack() as hooks:
        for path, module in model.named_modules() if _hide_overflow(variants) else ():
            if module not in tower:
                check = partial(_check_module, variants, path)
                hooks.enter_context(module.register_forward_hook(check))
        yield


def refuse_tower_overflow(
    tower: Graph, pictures: Iterable[Mapping[str, Array]], variants: Sequence[Variant]
) -> None:
    """Runs the graph itself, whose every value is one that the device must hold."""

    def check(node: fx.Node, result: Tensor) -> None:
        _check(variants, _layer_of(node), result)

    for inputs in pictures if _hide_overflow(variants) else ():
        tower.evaluate({name: torch.tensor(array) for name, array in inputs.items()}, check)


def _hide_overflow(variants: Sequence[Variant]) -> bool:
    return any(variant.largest_activation for variant in variants)


def _layer_of(node: fx.Node) -> str:
    """That of the last matrix up to this node."""
    while node.op != "root":
        if node.op == "call_function" and (weight := node.kwargs.get("weight")):
            assert isinstance(weight, fx.Node)
            if isinstance(matrix := weight_of(weight), Matrix):
                return matrix.name.replace(".weight", "")
        node = node.prev
    return "of the vision tower's inputs"


def _check_module(
    variants: Sequence[Variant], path: str, module: nn.Module, _: Any, output: Any
) -> None:
    _check(variants, path, output[0] if isinstance(output, tuple) else output)


def _check(variants: Sequence[Variant], layer: str, result: Any) -> None:
    if not isinstance(result, Tensor) or not result.is_floating_point() or not result.numel():
        return
    largest = float(result.abs().max())
    for variant in variants:
        if (limit := variant.largest_activation) and largest > limit:
            raise VerificationError(
                f"verification failed: layer {layer} gives values up to {largest:.3g}, and variant "
                f"{variant.name} overflows above {limit:g}. Use --weights f32."
            )
