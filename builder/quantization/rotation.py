"""An orthogonal rotation of a layer's inputs, which spreads an outlier over its whole row.

Applied to weights and activations alike, it changes no product. The cpu target's native/hadamard.c
does the same to activations.
"""

import math
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

_SHORTEST_RUN, _LONGEST_RUN = 16, 4096
_LARGEST_MATRIX = 64
_SMOOTHING_STRENGTH = 0.75
_LOUDEST, _LOUDEST_IN_EMBEDDING = 1024, 16
_GOLDEN_RATIO = 0x9E3779B1  # in 32 bits


def rotate(x: Tensor) -> Tensor:
    """Along the last axis."""
    return _hadamard(x * _signs(x.shape[-1]))


def unrotate(x: Tensor) -> Tensor:
    return _hadamard(x).mul_(_signs(x.shape[-1]))


def quieting(norm_weight: Tensor, is_embedding: bool) -> Tensor:
    """Factors for the inputs that a norm makes loud, as in SmoothQuant.

    Rotation gives every column of a matrix the same error, and a loud input would magnify its own.
    A tied embedding gets less, since its rows are also looked up, and only lose by it there.
    """
    loudest = _LOUDEST_IN_EMBEDDING if is_embedding else _LOUDEST
    sizes = norm_weight.abs()
    loudness = (sizes / sizes.median().clamp_min(1e-30)).clamp(1, loudest)
    return loudness.pow(-_SMOOTHING_STRENGTH)


@cache
def _signs(width: int) -> Tensor:
    """Without them, a row's mean would gather in one column, and be an outlier there."""
    columns = torch.arange(width)
    return 1.0 - 2 * ((columns * columns & 0xFFFFFFFF) * (_GOLDEN_RATIO - 2**32) >> 31 & 1)


def _hadamard(x: Tensor) -> Tensor:
    """It is its own inverse. The last few columns, which fill no run, stay as they are."""
    runs = x.split(list(_run_lengths(x.shape[-1])), dim=-1)
    return torch.cat([_mixed(run) if run.shape[-1] >= _SHORTEST_RUN else run for run in runs], -1)


def _run_lengths(width: int) -> Iterator[int]:
    """Powers of two, the longest first."""
    while width:
        run = min(1 << width.bit_length() - 1, _LONGEST_RUN)
        yield run
        width -= run


def _mixed(run: Tensor) -> Tensor:
    """A Hadamard matrix is the Kronecker product of two smaller ones."""
    inner = min(run.shape[-1], _LARGEST_MATRIX)
    square = torch.unflatten(run, -1, (-1, inner)) @ _matrix(inner)
    return (_matrix(square.shape[-2]) @ square).flatten(-2)


@cache
def _matrix(size: int) -> Tensor:
    if size == 1:
        return torch.ones(1, 1)
    half = _matrix(size // 2).sign()
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), half) / math.sqrt(size)
