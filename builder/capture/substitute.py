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
from torch import nn
from transformers import PreTrainedModel

from aotpack.builder import ops
from aotpack.builder.capture import attention, experts, recurrent, rotary
from aotpack.builder.capture.probing import agrees, attempt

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
            elif forward := next(filter(None, (find(module) for find in _RECOGNIZERS)), None):
                patch(module, "forward", forward)
            if hasattr(module, "_deepstack_process"):  # its rows come whole: zero at text tokens
                patch(module, "_deepstack_process", lambda hidden, _, rows: hidden + rows)
        yield


# Globals of a modeling module, each with what makes its substitute from the original.
_FUNCTIONS: dict[str, Callable[[Forward], Forward]] = {
    "apply_rotary_pos_emb": partial(rotary.substitute_rotation, heads_first=True),
    "apply_rotary_pos_emb_vision": partial(rotary.substitute_rotation, heads_first=False),
    "create_causal_mask": lambda _: partial(attention.causal_mask, sliding=False),
    "create_sliding_window_causal_mask": lambda _: partial(attention.causal_mask, sliding=True),
    "create_bidirectional_mask": lambda _: partial(attention.bidirectional_mask, sliding=False),
    "create_bidirectional_sliding_window_mask": lambda _: partial(
        attention.bidirectional_mask, sliding=True
    ),
    "causal_conv1d_forward": lambda _: recurrent.convolve,
    "mamba2_scan_forward": lambda _: recurrent.scan,
    "torch_chunk_gated_delta_rule": lambda _: recurrent.delta_rule,
}


def _rms_norm(module: nn.Module) -> Forward | None:
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    if not epsilon or list(shapes) != ["weight"] or len(shapes["weight"]) != 1:
        return None
    random = torch.Generator().manual_seed(0)
    weight, *rows = torch.randn(3, *shapes["weight"], generator=random)
    x = torch.stack([rows[0] + 1, rows[1] * epsilon**0.5])  # the small row shows up epsilon
    result = attempt(lambda: torch.func.functional_call(module, {"weight": weight}, x))
    if agrees(result, ops.rms_norm(x, weight, epsilon)):
        return lambda x: ops.rms_norm(x, module.weight, epsilon)
    if agrees(result, ops.rms_norm(x, 1 + weight, epsilon)):
        return lambda x: ops.rms_norm(x, 1 + module.get_parameter("weight"), epsilon)
    return None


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
    _rms_norm,
    _activation,
    _patch_conv,
    rotary.recognize,
    experts.recognize_router,
    experts.recognize_experts,
)
