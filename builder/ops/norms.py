"""Norms."""

from torch import Tensor
from torch.nn import functional

from aotpack.builder.ops.declaration import custom_op, like_first

NORMS = ("rms_norm", "layer_norm")


@custom_op(row_wise=True, span="weight", fake=like_first)
def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Normalizes each run of as many columns as there are weights, such as a head's."""
    runs = x.unflatten(-1, (-1, len(weight)))
    return functional.rms_norm(runs, weight.shape, weight, epsilon).flatten(-2)


@custom_op(row_wise=True, span="weight", fake=like_first)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    runs = x.unflatten(-1, (-1, len(weight)))
    return functional.layer_norm(runs, weight.shape, weight, bias, epsilon).flatten(-2)
