"""Exported ops that have no rule, written in those that have. Any other gets torch's own."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from aotpack.builder.errors import UnsupportedModelError

aten = torch.ops.aten

_LARGEST = torch.finfo(torch.float32).max
_SMALL = 0.01  # below it, 1 + x would lose digits that three terms of a series keep
_MOST_PRODUCTS = 1 << 20  # of two matrices, in the example, where neither is a plain weight


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else torch.maximum(x, torch.as_tensor(min))
    return x if max is None else torch.minimum(x, torch.as_tensor(max))


def _divide(x: Tensor, y: Any, rounding_mode: str = "floor") -> Tensor:
    quotient = x / torch.as_tensor(y)  # a product with 1 / y could fall short of a whole number
    return quotient.floor() if rounding_mode == "floor" else quotient.long()


def _put(x: Tensor, indices: Any, value: Tensor, accumulate: bool = False) -> Tensor:
    """Only `x[mask] = number`."""
    mask, *others = indices
    is_mask = mask is not None and mask.dtype == torch.bool and mask.ndim == x.ndim
    if others or accumulate or value.ndim or not is_mask:
        raise UnsupportedModelError("it uses aten.index_put, which the primitives do not express")
    return torch.where(mask, value, x)


def _round(x: Tensor) -> Tensor:
    below = x.floor()
    is_odd, rest = below.remainder(2) == 1, x - below
    return below + ((rest > 0.5) | ((rest == 0.5) & is_odd)).float()


def _softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    odds = (x - x.amax(dim, keepdim=True)).exp()
    return odds / odds.sum(dim, keepdim=True)


def _log_sum_exp(x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    peak = x.amax(dim, keepdim=True).clamp(-_LARGEST, _LARGEST)
    result = (x - peak).exp().sum(dim, keepdim=True).log() + peak
    return result if keepdim else result.squeeze(dim)


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    total = x.sum(dim, keepdim=keepdim)
    return total / (x.numel() // total.numel())


def _variance(
    x: Tensor, dim: Any = None, unbiased: Any = True, keepdim: bool = False, correction: Any = None
) -> Tensor:
    total = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
    lost_degrees: int = unbiased if correction is None else correction
    return total / (x.numel() // total.numel() - lost_degrees)


def _norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dim or (), keepdim)
    if not order:
        return (x != 0).float().sum(dim, keepdim=keepdim)
    powers = x.square() if order == 2 else x.abs() ** order
    return torch.pow(powers.sum(dim, keepdim=keepdim), 1 / order)


def _layer_norm(
    x: Tensor, axes: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    normal = torch.layer_norm(x.flatten(-len(axes)), [math.prod(axes)], eps=eps).view(x.shape)
    normal = normal if weight is None else normal * weight
    return normal if bias is None else normal + bias


def _largest(x: Tensor, dim: Any = None, keepdim: bool = False, sign: int = 1) -> Any:
    if dim is None:
        return (x * sign).amax() * sign
    values, places = x.topk(1, dim, largest=sign > 0)
    return (values, places) if keepdim else (values.squeeze(dim), places.squeeze(dim))


def _smallest_k(x: Tensor, k: int, dim: int = -1, *_: Any) -> tuple[Tensor, Tensor]:
    values, places = (-x).topk(k, dim)
    return -values, places


def _sort(x: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return tuple(x.topk(x.shape[dim], dim, largest=descending))


def _one_hot(x: Tensor, classes: int) -> Tensor:
    return x[..., None] == torch.arange(classes)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, adds: bool = False) -> Tensor:
    """Where an index comes twice, torch leaves open which wins. Here the greater does."""
    hits = _one_hot(index.movedim(dim, -1), x.shape[dim]).bool()
    if isinstance(source, Tensor):
        source = source[tuple(map(slice, index.shape))].movedim(dim, -1)[..., None]
    if adds:
        return x + torch.where(hits, source, 0.0).sum(-2).movedim(-1, dim)
    if isinstance(source, Tensor):
        source = torch.where(hits, source, -math.inf).amax(-2).movedim(-1, dim)
    return torch.where(hits.amax(-2).movedim(-1, dim), source, x)


def _pad(x: Tensor, sizes: list[int], mode: str = "constant", value: Any = None) -> Tensor:
    if mode != "constant":
        raise UnsupportedModelError(f"it pads in the mode {mode!r}")
    for axis, (before, after) in enumerate(zip(sizes[::2], sizes[1::2], strict=True), start=1):
        if before or after:
            x = x.movedim(-axis, 0)
            padding = torch.full_like(x[:1], value or 0)
            kept = x[max(-before, 0) : len(x) + min(after, 0)]
            x = torch.cat([*[padding] * before, kept, *[padding] * after]).movedim(0, -axis)
    return x


def _cumulative_sum(x: Tensor, dim: int, **_: Any) -> Tensor:
    is_before = torch.ones(x.shape[dim], x.shape[dim]).triu().bool()
    return torch.where(is_before, x.movedim(dim, -1)[..., None], 0).sum(-2).movedim(-1, dim)


def _matmul(x: Tensor, other: Tensor) -> Tensor:
    if x.ndim < 2 or other.ndim < 2:
        return (x[:, None] * other).sum(-2) if other.ndim > 1 else (x * other).sum(-1)
    products = x[..., None, :] * other.mT[..., None, :, :]
    if products.numel() > _MOST_PRODUCTS:
        raise UnsupportedModelError("it multiplies large matrices that differ by token or by head")
    return products.sum(-1)


def _add_product(added: Tensor, x: Tensor, y: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return x @ y * alpha + added * beta if beta else x @ y * alpha


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ weight.t() if bias is None else x @ weight.t() + bias


COMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.add: lambda x, y, alpha: x + y * alpha,
    aten.sub: lambda x, y, alpha: x - y * alpha,
    aten.rsub: lambda x, y, alpha=1: torch.as_tensor(y) - (x if alpha == 1 else x * alpha),
    aten.reciprocal: lambda x: torch.tensor(1.0) / x,
    aten.div: _divide,
    aten.floor_divide: _divide,
    aten.remainder: lambda x, y: x - _divide(x, y) * y,
    aten.ceil: lambda x: -(-x).floor(),
    aten.trunc: lambda x: x.long(),
    aten.round: _round,
    aten.sign: lambda x: (x > 0).float() - (x < 0).float(),
    aten.log1p: lambda x: torch.where(x.abs() < _SMALL, x - x**2 / 2 + x**3 / 3, (1 + x).log()),
    aten.log2: lambda x: x.log() / math.log(2),
    aten.log10: lambda x: x.log() / math.log(10),
    aten.expm1: lambda x: torch.where(x.abs() < _SMALL, x + x**2 / 2 + x**3 / 6, x.exp() - 1),
    aten.exp2: lambda x: (x * math.log(2)).exp(),
    aten.clamp: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: lambda x, bound: _clamp(x, max=bound),
    aten.ne: lambda x, y: ~(x == y),
    aten.isnan: lambda x: ~(x == x),
    aten.logical_not: lambda x: x == 0,
    aten.logical_and: lambda x, y: x.bool() & y.bool(),
    aten.logical_or: lambda x, y: x.bool() | y.bool(),
    aten.index_put: _put,
    aten.masked_fill: lambda x, mask, value: torch.where(mask, value, x),
    aten.softmax: _softmax,
    aten._softmax: _softmax,
    aten.log_softmax: lambda x, dim, *_: x - x.logsumexp(dim, keepdim=True),
    aten.logsumexp: _log_sum_exp,
    aten.mean: _mean,
    aten.var: _variance,
    aten.std: lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
    aten.linalg_vector_norm: _norm,
    aten.layer_norm: _layer_norm,
    aten.any: lambda x, dim=(), keepdim=False: x.bool().amax(dim, keepdim),
    aten.all: lambda x, dim=(), keepdim=False: ~(x == 0).amax(dim, keepdim),
    aten.amin: lambda x, dim=(), keepdim=False: -(-x).amax(dim, keepdim),
    aten.max: _largest,
    aten.min: lambda *args: _largest(*args, sign=-1),  # type: ignore[misc]
    aten.argmax: lambda *args: _largest(*args)[1],
    aten.argmin: lambda x, *args: (-x).argmax(*args),
    aten.topk: _smallest_k,
    aten.sort: _sort,
    aten.argsort: lambda *args, **kwargs: _sort(*args, **kwargs)[1],
    aten.one_hot: _one_hot,
    aten.scatter: _scatter,
    aten.scatter_add: lambda *args: _scatter(*args, adds=True),  # type: ignore[misc]
    aten.pad: _pad,
    aten.cumsum: _cumulative_sum,
    **dict.fromkeys((aten.matmul, aten.mm, aten.bmm), _matmul),
    aten.addmm: _add_product,
    aten.linear: _linear,
}
