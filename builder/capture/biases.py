"""Tells what attention's masks and biases are, by evaluating them for the longest text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from aotpack.builder.capture.attention import MASK, Mask
from aotpack.builder.capture.sized import Sized, at_length, in_example
from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.weights import Weight

aten = torch.ops.aten

HIDDEN = -1e9  # a score this low hides its key

_MOST_ELEMENTS = 1 << 27
_SHORT_TEXT = 16
# What these do to a mask shows in a short text.
_HARMLESS = {
    *(aten.to, aten.slice, aten.alias, aten.expand, aten.unsqueeze),
    *(aten.eq, aten.ne, aten.lt, aten.bitwise_not),
}


@dataclass(frozen=True)
class Bias:
    """What is added to the scores, or else the condition under which a key is hidden."""

    term: Sized
    factor: float = 1.0
    hides_where: bool | None = None

    def at_length(self, length: int) -> Tensor:
        """[heads, queries, keys], in which any may be 1."""
        value: Tensor = at_length(self.term, length)
        if self.hides_where is not None or value.dtype == torch.bool:
            value = torch.where(value.bool() == bool(self.hides_where), -torch.inf, 0.0)
        value = torch.atleast_2d(value * self.factor)
        return value.reshape(-1, *value.shape[-2:])

    def check_size(self, length: int | None) -> int:
        sizes = [
            size if isinstance(size, int) else 1 if in_example(size) == 1 else length
            for size in self.term.example.shape
        ]
        if not length or torch.Size(sizes).numel() > _MOST_ELEMENTS:  # type: ignore[arg-type]
            raise UnsupportedModelError(
                "its attention makes a mask or a bias of its own, which is too large to examine"
            )
        return length


def decoder_settings(
    biases: Sequence[Bias], heads: int, longest: int | None
) -> tuple[int, bool, dict[str, Any]]:
    """The window, whether images attend both ways, and what only `biased_paged_attention` takes."""
    masks, slopes = [], torch.zeros(heads)
    for bias in biases:
        found = _transformers_mask(bias) or _mask_or_slopes(bias, longest)
        if isinstance(found, Mask):
            masks.append(found)
        else:
            slopes = slopes + found
    chunks = {mask.chunk for mask in masks} - {0}
    if not masks or not all(mask.causal for mask in masks) or len(chunks) > 1:
        raise UnsupportedModelError("its attention mask is not causal, sliding or in chunks")
    weight = Weight.of("alibi_slopes", slopes) if slopes.any() else None
    is_two_way = all(mask.two_way for mask in masks)
    return _narrowest(masks), is_two_way, {"chunk": max(chunks, default=0), "slopes": weight}


def encoder_settings(biases: Sequence[Bias], heads: int, longest: int | None) -> dict[str, Any]:
    """The arguments that only `biased_encoder_attention` has."""
    found = list(map(_transformers_mask, biases))
    masks = [mask for mask in found if mask]
    if any(mask.causal for mask in masks):
        raise UnsupportedModelError("its attention is causal, and is not in a decoder")
    others = tuple(bias for bias, mask in zip(biases, found, strict=True) if not mask)
    table = _by_distance(others, heads, longest) if others else None
    return {"window": _narrowest(masks), "bias": table}


def _narrowest(masks: Sequence[Mask]) -> int:
    return min((mask.window for mask in masks if mask.window), default=0)


def _transformers_mask(bias: Bias) -> Mask | None:
    """One that a substitute made, perhaps since cast or sliced. It is known at any length."""
    source = bias.term
    while getattr(source.node.target, "overloadpacket", None) in _HARMLESS:
        if len(source.tensor_operands) > 1 or not isinstance(source.args[0], Sized):
            return None
        source = source.args[0]
    if source.node.target is not MASK:
        return None
    mask, values = Mask(*source.args[1:]), bias.at_length(_SHORT_TEXT)
    return mask if _is_mask(values, mask) else None


def _is_mask(values: Tensor, mask: Mask) -> bool:
    visible = mask.visible(values.shape[-1])
    return bool(torch.where(visible, values == 0, values <= HIDDEN).all())


def _has_slopes(values: Tensor, slopes: Tensor) -> bool:
    """Softmax ignores what all of a query's keys gain."""
    errors = values - values[..., :1] - slopes[:, None, None] * torch.arange(values.shape[-1])
    return bool((errors.abs() <= 1e-6 * values.abs().amax(dim=-1, keepdim=True)).all())


@lru_cache(maxsize=2)  # most layers have the same
def _mask_or_slopes(bias: Bias, longest: int | None) -> Mask | Tensor:
    if getattr(bias.term.node.target, "overloadpacket", None) is aten.zeros:
        return torch.zeros(1)
    length = bias.check_size(longest)
    # The shorter text shows up one that changes with the length.
    long, short = (bias.at_length(each) for each in (length, min(length, _SHORT_TEXT)))
    if (long <= HIDDEN).any():
        seen = int((long[0, -1] > HIDDEN).sum())
        mask = Mask(causal=True, window=0 if seen == length else seen, chunk=0)
        if _is_mask(long, mask) and _is_mask(short, mask):
            return mask
    else:
        slopes = (long[:, 0, -1] - long[:, 0, 0]) / (length - 1)
        if _has_slopes(long, slopes) and _has_slopes(short, slopes):
            return slopes
    raise UnsupportedModelError("its attention has a mask or a bias that is no window and no ALiBi")


@lru_cache(maxsize=2)  # so that a package stores it once
def _by_distance(biases: tuple[Bias, ...], heads: int, longest: int | None) -> Weight:
    """It may be learned, and so is checked only when the weights are read."""
    length = min(bias.check_size(longest) for bias in biases)

    def read() -> Tensor:
        values, short = (
            sum((bias.at_length(n) for bias in biases), torch.zeros(heads, n, n))
            for n in (length, min(length, _SHORT_TEXT))
        )
        is_by_distance = values[:, 1:, 1:].equal(values[:, :-1, :-1])
        if not is_by_distance or not short.equal(values[:, :_SHORT_TEXT, :_SHORT_TEXT]):
            raise UnsupportedModelError("its attention's bias depends on more than the distance")
        return torch.cat([values[:, 1:, 0].flip(1), values[:, 0]], dim=1).clamp_min(HIDDEN)

    return Weight("bias_by_distance", (heads, 2 * length - 1), read)
