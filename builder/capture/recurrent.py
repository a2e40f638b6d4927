"""The substitutes for a recurrent layer's convolution, its scan, and the gated norm after them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from aotpack.builder import ops
from aotpack.builder.capture import step_inputs
from aotpack.builder.capture.probing import agrees, attempt
from aotpack.builder.errors import UnsupportedModelError

_CONV_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}
_LARGEST_FLOAT = torch.finfo(torch.float32).max


def _next_state() -> list[Any]:
    """The arguments that every op with state takes."""
    step = step_inputs.current()
    if "state" not in step.tensors:
        raise UnsupportedModelError("it is recurrent, and is not in a decoder")
    step.recurrent_layers += 1
    names = ("state", "query_starts", "context_lengths", "state_slots")
    return [*(step.tensors[name] for name in names), step.recurrent_layers - 1]


def convolve(
    conv: nn.Conv1d, x: Tensor, cache: None, layer: int, activation: str | None = None, **_: Any
) -> Tensor:
    """Takes and gives [1, channels, tokens]."""
    if activation not in _CONV_ACTIVATIONS:
        raise UnsupportedModelError(f"its convolution ends in {activation}")
    if conv.groups != conv.in_channels or conv.dilation != (1,):
        raise UnsupportedModelError("its convolution mixes channels, or skips tokens")
    taps, kind = conv.weight[:, 0].transpose(0, 1), _CONV_ACTIVATIONS[activation]
    rows = x[0].transpose(0, 1)
    return ops.causal_conv1d(rows, taps, conv.bias, *_next_state(), kind).transpose(0, 1)[None]


def scan(mixer: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: None, **_: Any) -> Tensor:
    """Takes and gives [1, tokens, width]."""
    steps, rates = functional.softplus(dt[0] + mixer.dt_bias), -mixer.A_log.exp()
    limits = (min(float(limit), _LARGEST_FLOAT) for limit in mixer.time_step_limit)
    operands = (x[0], steps, b[0], c[0], rates, mixer.D)
    return ops.ssd_scan(*operands, *_next_state(), mixer.ssm_state_size, *limits)[None]


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """Takes and gives [1, tokens, heads, head width]."""
    if not options.get("use_qk_l2norm_in_kernel") or g.ndim != 3:
        raise UnsupportedModelError("its delta rule has keys of any length, or a decay for each")
    rows = (x[0].flatten(1) for x in (v, q, k, g, beta))
    result = ops.gated_delta(*rows, *_next_state(), k.shape[-1])
    return result.unflatten(1, v.shape[2:])[None], None


def recognize_gated_norm(module: nn.Module) -> Callable[[Tensor, Tensor], Tensor] | None:
    """An RMS norm, perhaps over groups of columns, with a gate before or after it."""
    epsilon = getattr(module, "variance_epsilon", None)
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    if not epsilon or list(shapes) != ["weight"] or len(shapes["weight"]) != 1:
        return None
    (width,) = shapes["weight"]
    span = getattr(module, "group_size", width)

    def normalize(x: Tensor, weight: Tensor) -> Tensor:
        if span == width:
            return ops.rms_norm(x, weight, epsilon)
        return ops.rms_norm(x, torch.ones(span), epsilon) * weight

    def gate_first(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        return normalize(x * functional.silu(gate), weight)

    def gate_last(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        return normalize(x, weight) * functional.silu(gate)

    random = torch.Generator().manual_seed(0)
    (weight, _), x, gate = torch.randn(3, 2, width, generator=random)
    x[1] *= epsilon**0.5  # the small row shows up epsilon
    result = attempt(lambda: torch.func.functional_call(module, {"weight": weight}, (x, gate)))
    for form in (gate_first, gate_last) if result is not None else ():
        if agrees(result, form(x, gate, weight)):
            return lambda x, gate: form(x, gate, module.get_parameter("weight"))
    return None
