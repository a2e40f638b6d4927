"""The substitutes for a mixture of experts: its router, and the experts themselves."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from aotpack.builder import ops
from aotpack.builder.capture.probing import agrees, attempt
from aotpack.builder.errors import UnsupportedModelError


@dataclass(frozen=True)
class Routing:
    """Stands in for both the chosen experts and their shares."""

    logits: Tensor
    top_k: int
    normalize: bool


def recognize_router(module: nn.Module) -> Callable[[Tensor], Any] | None:
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    top_k = getattr(module, "top_k", None)
    if not isinstance(top_k, int) or list(shapes) != ["weight"] or list(module.buffers()):
        return None
    random = torch.Generator().manual_seed(0)
    weight = torch.randn(shapes["weight"], generator=random) / shapes["weight"][-1] ** 0.5
    x = torch.randn(16, weight.shape[-1], generator=random)
    result = attempt(lambda: torch.func.functional_call(module, {"weight": weight}, x))
    shares, chosen = (x @ weight.T).softmax(dim=-1).topk(top_k)
    if not isinstance(result, tuple) or len(result) != 3 or not agrees(result[2], chosen):
        return None
    normalize = not agrees(result[1], shares)
    if normalize and not agrees(result[1], shares / shares.sum(dim=-1, keepdim=True)):
        return None

    def forward(x: Tensor) -> tuple[Tensor, Routing, Routing]:
        logits = functional.linear(x.reshape(-1, x.shape[-1]), module.get_parameter("weight"))
        routing = Routing(logits, top_k, normalize)
        return logits, routing, routing

    return forward


def recognize_experts(module: Any) -> Callable[..., Tensor] | None:
    if not hasattr(module, "is_concatenated"):  # set by transformers on every stack of experts
        return None
    x = torch.linspace(-20, 20, 162).view(2, -1).T.reshape(1, -1)
    gated = attempt(lambda: module._apply_gate(x))
    kind = next((k for k in ops.ACTIVATIONS if agrees(gated, ops.gated_activation(x, k))), None)
    is_plain = (
        module.has_gate and module.is_concatenated and not (module.has_bias or module.is_transposed)
    )

    def forward(x: Tensor, routing: Any, _: Any) -> Tensor:
        if not isinstance(routing, Routing):
            raise UnsupportedModelError("its router does not take the top of a plain softmax")
        if not kind or not is_plain:
            raise UnsupportedModelError("its experts are not plain gated layers with no bias")
        matrices = module.gate_up_proj.flatten(0, 1), module.down_proj.flatten(0, 1)
        result: Tensor = ops.fused_moe(
            x, routing.logits, *matrices, routing.top_k, routing.normalize, kind
        )
        return result

    return forward
