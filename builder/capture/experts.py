"""The substitutes for a mixture of experts. Any router but a plain one is ordinary graph."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from aotpack.builder import ops
from aotpack.builder.capture import step_inputs
from aotpack.builder.capture.probing import agrees, attempt
from aotpack.builder.errors import UnsupportedModelError

_FAR = 1e4  # past any limit that an expert has


class _Activation(NamedTuple):
    """The arguments of `ops.expert_activation`."""

    kind: str
    form: str = "gated"
    limit: float = 0.0
    offset: float = 0.0


def recognize_router(module: nn.Module) -> Callable[[Tensor], Any] | None:
    """One that takes the top of a softmax, as `fused_moe` does."""
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    top_k = getattr(module, "top_k", None)
    if not isinstance(top_k, int) or list(shapes) != ["weight"] or list(module.buffers()):
        return None

    def route(x: Tensor, weight: Tensor, normalize: bool) -> tuple[Tensor, Tensor, Tensor]:
        logits = functional.linear(x.reshape(-1, x.shape[-1]), weight)
        shares, ids = logits.softmax(dim=-1).topk(top_k)
        return logits, shares / shares.sum(dim=-1, keepdim=True) if normalize else shares, ids

    def forward(x: Tensor, normalize: bool) -> tuple[Tensor, Tensor, Tensor]:
        logits, shares, ids = route(x, module.get_parameter("weight"), normalize)
        step_inputs.current().plain_routing = step_inputs.Routing(logits, shares, ids, normalize)
        return logits, shares, ids

    random = torch.Generator().manual_seed(0)
    weight = torch.randn(shapes["weight"], generator=random) / shapes["weight"][-1] ** 0.5
    x = torch.randn(16, weight.shape[-1], generator=random)
    x[8:] *= 4  # large logits show up a cap
    result = attempt(lambda: torch.func.functional_call(module, {"weight": weight}, x))
    if not isinstance(result, tuple) or len(result) != 3:
        return None
    for normalize in (False, True):
        if agrees(result[1:], route(x, weight, normalize)[1:]):
            return partial(forward, normalize=normalize)
    return None


def recognize_experts(module: Any) -> Callable[..., Tensor] | None:
    if not hasattr(module, "is_concatenated"):  # set by transformers on every stack of experts
        return None
    is_interleaved = module.has_gate and not module.is_concatenated
    function = module._apply_gate if module.has_gate else module.act_fn
    activation = _measure(function, module.has_gate, is_interleaved)
    name = "gate_up_proj" if module.has_gate else "up_proj"

    def forward(x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        if module.has_post_expert_norm:
            raise UnsupportedModelError("it normalizes each expert's result")
        if not activation:
            raise UnsupportedModelError("its experts have an activation that is not a known one")
        up, down = getattr(module, name), module.down_proj
        experts = len(up)
        up, down = (_stacked(matrix, module.is_transposed) for matrix in (up, down))
        biases: list[Tensor | None] = [None, None]
        if module.has_bias:
            biases = [getattr(module, f"{name}_bias").flatten(), module.down_proj_bias.flatten()]
        if is_interleaved:
            order = torch.arange(len(up)).view(experts, -1, 2).mT.flatten()
            up, biases[0] = (w if w is None else w.index_select(0, order) for w in (up, biases[0]))
        plain = step_inputs.current().plain_routing
        is_plain = activation == _Activation(activation.kind) and not module.has_bias
        if plain and plain.is_unchanged(ids, shares) and is_plain:
            settings = ids.shape[1], plain.normalize, activation.kind
            return ops.fused_moe(x, plain.logits, up, down, *settings)
        weights = up, biases[0], down, biases[1]
        return ops.routed_experts(x, ids.float(), shares, *weights, experts, *activation)

    return forward


def recognize_scaled_inputs(module: Any) -> Callable[[Tensor], Any] | None:
    """A layer that gives every expert every token, times its score, which is 0 for most.

    Its experts are a stack with no bias, so one whose input is 0 adds nothing, and need not run.
    """
    if set(dict(module.named_children())) != {"router", "experts", "shared_expert"}:
        return None
    stack, top_k = module.experts, getattr(module.router, "top_k", None)
    if not top_k or set(dict(stack.named_parameters())) != {"gate_up_proj", "down_proj"}:
        return None
    count, width, _ = stack.gate_up_proj.shape
    random = torch.Generator().manual_seed(0)
    x, up, down = (
        torch.randn(shape, generator=random) / 8
        for shape in ((3, width), (count, width, 4), (count, 2, width))
    )
    router = {
        n: torch.randn(p.shape, generator=random) for n, p in module.router.named_parameters()
    }
    weights = {"experts.gate_up_proj": up, "experts.down_proj": down}
    weights |= {f"router.{name}": weight for name, weight in router.items()}

    def blend(x: Tensor, scores: Tensor, up: Tensor, down: Tensor, kind: str) -> Any:
        up, down, (chosen, ids) = _stacked(up, True), _stacked(down, True), scores.topk(top_k)
        result = module.shared_expert(x)
        for score, one_id in zip(chosen.split(1, dim=1), ids.float().split(1, dim=1), strict=True):
            operands = x * score, one_id, torch.ones_like(score), up, None, down, None
            result = result + ops.routed_experts(*operands, count, *_Activation(kind))
        return result

    def forward(x: Tensor, kind: str) -> tuple[Tensor, Tensor]:
        x = x.reshape(-1, width)
        scores, logits = module.router(x)
        return blend(x, scores, stack.gate_up_proj, stack.down_proj, kind), logits

    with mock.patch.object(module.shared_expert, "forward", torch.sin):
        result = attempt(lambda: torch.func.functional_call(module, weights, x)[0])
        scores = attempt(lambda: torch.func.functional_call(module.router, router, x)[0])
        for kind in ops.ACTIVATIONS if result is not None else ():
            if agrees(result, attempt(partial(blend, x, scores, up, down, kind))):
                return partial(forward, kind=kind)
    return None


def _stacked(matrices: Tensor, is_transposed: bool) -> Tensor:
    return (matrices.transpose(1, 2) if is_transposed else matrices).flatten(0, 1)


def _measure(
    function: Callable[[Tensor], Tensor], is_gated: bool, is_interleaved: bool
) -> _Activation | None:
    def run(gate: Tensor, up: Tensor) -> Any:
        both = torch.stack([gate, up], dim=int(is_interleaved)).view(1, -1)
        return attempt(lambda: function(both if is_gated else gate[None]))

    steps = torch.cat([torch.linspace(-20, 20, 41), torch.tensor([-_FAR, -0.4, 0.3, _FAR])])
    gate, up = torch.cartesian_prod(steps, steps).T
    result = run(gate, up)
    if result is None:
        return None
    forms: list[tuple[Any, ...]] = [("plain",), ("squared",)]
    if is_gated:
        # With one gate, the results for three values of `up` give its limit and its offset.
        at_zero, at_half, at_far = run(torch.ones(3), torch.tensor([0, 0.5, _FAR]))[0].double()
        slope = (at_half - at_zero) * 2
        limit, offset = (float(f"{x / slope:.5g}") for x in (at_far - at_zero, at_zero))
        forms = [("gated", 0.0, 0.0), ("gated", 0.0, offset), ("gated", limit, offset)]
    x = torch.cat([gate, up])[None] if is_gated else gate[None]
    candidates = (_Activation(kind, *form) for form in forms for kind in ops.ACTIVATIONS)
    return next((c for c in candidates if agrees(result, ops.expert_activation(x, *c))), None)
