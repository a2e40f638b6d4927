"""Puts CustomOps into a model for as long as it is being exported.

A layer is recognized by running it, since names do not give the formula. One that is not
recognized is left alone, and then either flattens or is refused by name.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from aotpack.builder import ops
from aotpack.builder.capture import attention, rotary

Forward = Callable[..., Any]


@contextmanager
def substituted(model: nn.Module) -> Iterator[None]:
    with ExitStack() as patches:

        def patch(owner: object, name: str, value: object) -> None:
            patches.enter_context(mock.patch.object(owner, name, value))

        for source in {sys.modules[type(module).__module__] for module in model.modules()}:
            for name, replace in _FUNCTIONS.items():
                if name in vars(source):
                    patch(source, name, replace(vars(source)[name]))
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                # The public setter would try to load flash-attn.
                patch(module.config, "_attn_implementation_internal", attention.IMPLEMENTATION)
            elif forward := _rms_norm(module) or _activation(module) or rotary.recognize(module):
                patch(module, "forward", forward)
        yield


# Globals of a modeling module, each with what makes its substitute from the original.
_FUNCTIONS: dict[str, Callable[[Forward], Forward]] = {
    "apply_rotary_pos_emb": rotary.substitute_rotation,
    "create_causal_mask": lambda _: partial(attention.causal_mask, sliding=False),
    "create_sliding_window_causal_mask": lambda _: partial(attention.causal_mask, sliding=True),
}


def _rms_norm(module: nn.Module) -> Forward | None:
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    if not epsilon or list(shapes) != ["weight"] or len(shapes["weight"]) != 1:
        return None
    random = torch.Generator().manual_seed(0)
    weight, *rows = torch.randn(3, *shapes["weight"], generator=random)
    x = torch.stack([rows[0] + 1, rows[1] * epsilon**0.5])  # the small row shows up epsilon
    result = _try(lambda: torch.func.functional_call(module, {"weight": weight}, x))
    if _agrees(result, ops.rms_norm(x, weight, epsilon)):
        return lambda x: ops.rms_norm(x, module.weight, epsilon)
    if _agrees(result, ops.rms_norm(x, 1 + weight, epsilon)):
        return lambda x: ops.rms_norm(x, 1 + module.get_parameter("weight"), epsilon)
    return None


def _activation(module: nn.Module) -> Forward | None:
    if type(module).__module__ != "transformers.activations" or list(module.parameters()):
        return None
    x = torch.cat([torch.linspace(-6, 6, 97), torch.tensor([-1e3, -30, 30, 1e3])])
    result = _try(lambda: module(x.clone()))
    for kind, function in ops.ACTIVATIONS.items():
        if _agrees(result, function(x)):
            return partial(ops.activation, kind=kind)
    return None


def _try(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception:  # it takes other arguments or shapes, so it is some other layer
        return None


def _agrees(result: Any, expected: Tensor) -> bool:
    has_shape = isinstance(result, Tensor) and result.shape == expected.shape
    return has_shape and torch.allclose(result, expected, rtol=1e-5, atol=1e-5)
