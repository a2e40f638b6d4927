"""Puts CustomOps into a model for as long as it is being exported.

A layer is recognized by running it, since names do not give the formula. One that is not
recognized is left alone, and then flattens into primitives.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from aotpack.builder import ops
from aotpack.builder.capture import attention, experts, recurrent, rotary
from aotpack.builder.capture.probing import agrees, attempt

Forward = Callable[..., Any]

_ODD_WIDTH = 1031  # a prime, so that a norm with no weight that works in groups is not taken


@contextmanager
def substituted(model: nn.Module) -> Iterator[None]:
    has_tower = hasattr(model.config, "vision_config")
    implementation = attention.WITH_BOUNDS if has_tower else attention.IMPLEMENTATION
    with ExitStack() as patches:

        def patch(owner: object, name: str, value: object) -> None:
            patches.enter_context(mock.patch.object(owner, name, value))

        for source in {sys.modules[type(module).__module__] for module in model.modules()}:
            for name, substitute in _FUNCTIONS.items():
                if name in vars(source):
                    patch(source, name, substitute)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                # The public setter would try to load flash-attn.
                patch(module.config, "_attn_implementation_internal", implementation)
            elif forward := next(filter(None, (find(module) for find in _RECOGNIZERS)), None):
                patch(module, "forward", forward)
            if hasattr(module, "_deepstack_process"):  # its rows come whole: zero at text tokens
                patch(module, "_deepstack_process", lambda hidden, _, rows: hidden + rows)
        yield


# Globals of a modeling module, and their substitutes.
_FUNCTIONS: dict[str, Forward] = {
    "create_causal_mask": partial(attention.causal_mask, kind="full"),
    "create_sliding_window_causal_mask": partial(attention.causal_mask, kind="sliding"),
    "create_chunked_causal_mask": partial(attention.causal_mask, kind="chunked"),
    # A model around a decoder makes its masks for it. Given none, the decoder makes its own.
    "create_masks_for_generate": lambda *_, **__: None,
    "create_bidirectional_mask": partial(attention.bidirectional_mask, kind="full"),
    "create_bidirectional_sliding_window_mask": partial(
        attention.bidirectional_mask, kind="sliding"
    ),
    "causal_conv1d_forward": recurrent.convolve,
    "mamba2_scan_forward": recurrent.scan,
    "torch_chunk_gated_delta_rule": recurrent.delta_rule,
}


def _norm(module: nn.Module) -> Forward | None:
    """An RMS or a layer norm with no bias, whose scale is its weight, or 1 more, or just 1."""
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    if not epsilon or set(shapes) - {"weight"} or len(shapes.get("weight", [0])) != 1:
        return None

    def normalize(x: Tensor, weight: Any, is_centered: bool, offset: int) -> Tensor:
        width = int(x.shape[-1])  # after a view, torch may hold even a known size as a symbol
        scale = torch.ones(width) if weight is None else offset + weight if offset else weight
        if is_centered:
            return ops.layer_norm(x, scale, None, epsilon)
        return ops.rms_norm(x, scale, epsilon)

    random = torch.Generator().manual_seed(0)
    weight, *rows = torch.randn(3, *shapes.get("weight", [_ODD_WIDTH]), generator=random)
    weights = dict.fromkeys(shapes, weight)
    x = torch.stack([rows[0] + 1, rows[1] * epsilon**0.5])  # the small row shows up epsilon
    result = attempt(lambda: torch.func.functional_call(module, weights, x))
    forms = product((False, True), (0, 1))
    form = next((f for f in forms if agrees(result, normalize(x, weights.get("weight"), *f))), None)
    return form and (lambda x: normalize(x, module.weight if shapes else None, *form))


def _activation(module: nn.Module) -> Forward | None:
    if type(module).__module__ != "transformers.activations" or list(module.parameters()):
        return None
    x = torch.cat([torch.linspace(-6, 6, 97), torch.tensor([-1e3, -30, 30, 1e3])])
    result = attempt(lambda: module(x.clone()))
    for kind, function in ops.ACTIVATIONS.items():
        if agrees(result, function(x)):
            return partial(ops.activation, kind=kind)
    return None


def _patch_conv(module: nn.Module) -> Forward | None:
    """The substitute takes one patch in each row."""
    if not isinstance(module, nn.Conv2d | nn.Conv3d) or module.stride != module.kernel_size:
        return None
    is_padded = module.padding != "valid" and any(module.padding)
    if is_padded or module.groups != 1 or set(module.dilation) != {1}:
        return None
    return lambda x: ops.patch_conv(x.flatten(1), module.weight.flatten(1), module.bias)


_RECOGNIZERS: tuple[Callable[[nn.Module], Forward | None], ...] = (
    recurrent.recognize_gated_norm,  # first, since it may pass for a plain one
    _norm,
    _activation,
    _patch_conv,
    rotary.recognize,
    experts.recognize_router,
    experts.recognize_experts,
    experts.recognize_scaled_inputs,
)
