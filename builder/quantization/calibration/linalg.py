"""Matrix products in the fastest type that is good enough for statistics."""

import torch
from torch import Tensor

from aotpack.builder.errors import BuildError
from aotpack.builder.quantization.formats import FLOAT_FORMATS

_HAS_BFLOAT16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
# Several times as fast as float32 where the CPU has it, and far slower where it does not.
FAST_FORMAT = "bf16" if _HAS_BFLOAT16 else "f32"
FAST = FLOAT_FORMATS[FAST_FORMAT]
_BAND = 512
_RETRIES = 8


def product(left: Tensor, right: Tensor) -> Tensor:
    return left.to(FAST) @ right.to(FAST)


def solve_lower(lower: Tensor, right: Tensor) -> Tensor:
    """Overwrites `right` with the x for which lower @ x is `right`."""
    for start in range(0, len(lower), _BAND):
        band, rest = slice(start, start + _BAND), slice(start + _BAND, None)
        right[band] = torch.linalg.solve_triangular(lower[band, band], right[band], upper=False)
        right[rest] -= product(lower[rest, band], right[band])
    return right


def add_gram(total: Tensor, x: Tensor) -> None:
    """Adds x.T @ x to the lower triangle of `total`, and leaves the upper one meaningless."""
    x = x.to(FAST)
    columns = x.T.contiguous()
    for start in range(0, len(total), _BAND):
        total[start:, start : start + _BAND] += columns[start:] @ x[:, start : start + _BAND]


def mirrored(gram: Tensor, diagonal: Tensor) -> Tensor:
    """Makes `gram` symmetric from its lower triangle, in place, with this diagonal."""
    # A transpose is fast only as a copy.
    gram.tril_(-1).add_(gram.T.contiguous()).diagonal().copy_(diagonal)
    return gram


def cholesky(gram: Tensor, order: Tensor) -> Tensor:
    """The lower factor, with rows and columns in that order.

    With an outlier token, the rounding error in `gram` can outweigh the usual damping. Each retry
    doubles the diagonal.
    """
    gram = gram[order].gather(1, order.expand(gram.shape))
    for _ in range(_RETRIES + 1):
        factor, failure = torch.linalg.cholesky_ex(gram)
        if not failure:
            return factor  # type: ignore[no-any-return]
        gram.diagonal().mul_(2)
    raise BuildError("cannot calibrate: a layer's inputs are not finite. Try --weights int8.")
