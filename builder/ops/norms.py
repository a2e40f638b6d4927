"""Norms."""

from torch import Tensor

from aotpack.builder.ops.declaration import custom_op, like_first

NORMS = ("rms_norm", "layer_norm")


@custom_op(row_wise=True, span="weight", fake=like_first, plain=True)
def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Normalizes each run of as many columns as there are weights, such as a head's."""
    return _normalized(x.unflatten(-1, (-1, len(weight))), weight, epsilon).flatten(-2)


@custom_op(row_wise=True, span="weight", fake=like_first, plain=True)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    runs = x.unflatten(-1, (-1, len(weight)))
    normal = _normalized(runs - runs.mean(dim=-1, keepdim=True), weight, epsilon)
    return (normal if bias is None else normal + bias).flatten(-2)


def _normalized(runs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return runs * (runs.square().mean(dim=-1, keepdim=True) + epsilon).rsqrt() * weight
