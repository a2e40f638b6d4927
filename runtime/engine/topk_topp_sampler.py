"""Samples with temperature, top-k, min-p and top-p, in numpy. An executor may do it faster."""

import math
from collections.abc import Sequence

import numpy as np

from aotpack.runtime.targets import NOT_FINITE, Array, Draw

_BUCKET = 256  # a draw picks a bucket and then a token in it, to avoid a cumsum over all
_BITS = 2**64 - 1


def sample_tokens(logits: Array, draws: Sequence[Draw]) -> list[int]:
    return [_draw(logits[draw.row], draw) for draw in draws]


def top_tokens(logits: Array, count: int) -> Array:
    """The ids of the `count` largest logits, largest first, and ties by id."""
    ids = _top_with_ties(logits, count)
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]


def _top_with_ties(logits: Array, count: int) -> Array:
    """In the order of their ids."""
    # Each bucket's peak is some token's logit, so the count-th peak is a floor for the answer.
    peaks = np.maximum.reduceat(logits, np.arange(0, len(logits), _BUCKET))
    ids = np.flatnonzero(logits >= _nth_largest(peaks, count))
    return ids[logits[ids] >= _nth_largest(logits[ids], count)]


def _nth_largest(values: Array, n: int) -> float:
    return float(np.partition(values, -n)[-n]) if n <= len(values) else -math.inf


def _draw(logits: Array, draw: Draw) -> int:
    likeliest = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(peak := logits[likeliest]):
        return NOT_FINITE
    if not draw.temperature:
        return likeliest
    candidates = None
    if 0 < draw.top_k < len(logits):
        candidates = _top_with_ties(logits, draw.top_k)
        logits = logits[candidates]
    weights = np.zeros(-(-len(logits) // _BUCKET) * _BUCKET, np.float32)
    used = np.subtract(logits, peak, out=weights[: len(logits)])
    used *= 1 / draw.temperature
    np.exp(used, out=used)
    if draw.min_p:
        weights *= weights >= draw.min_p
    choice = _draw_from_nucleus(logits, peak, weights, draw)
    return choice if candidates is None else int(candidates[choice])


def _draw_from_nucleus(logits: Array, peak: float, weights: Array, draw: Draw) -> int:
    """Top-p by rejection, with no sort: a token stands if likelier ones sum to below `top_p`.

    Otherwise all of the nucleus is among those, and the next draw is from them alone.
    """
    buckets = weights.reshape(-1, _BUCKET)
    sums = _sums(buckets)
    limit = draw.top_p * sums.sum()
    attempt = 0
    while True:
        bucket, share = _pick(sums, _uniform(draw, attempt))
        choice = bucket * _BUCKET + _pick(buckets[bucket], share)[0]
        if draw.top_p >= 1 or logits[choice] == peak:
            return choice
        weights[: len(logits)] *= logits > logits[choice]  # weights can tie where logits do not
        sums = _sums(buckets)
        if sums.sum() < limit:
            return choice
        attempt += 1


def _sums(buckets: Array) -> Array:
    sums: Array = np.einsum("ij->i", buckets)  # three times as fast as sum()
    return sums


def _pick(weights: Array, share: float) -> tuple[int, float]:
    """Where the running sum reaches this share of the whole, and at what share of that weight.

    A share is above 0 and up to 1, so that a weight of zero is never picked.
    """
    totals = weights.cumsum(dtype=np.float64)
    target = share * totals[-1]
    index = int(totals.searchsorted(target))
    before = totals[index - 1] if index else 0
    return index, (target - before) / (totals[index] - before)


def _uniform(draw: Draw, attempt: int) -> float:
    """SplitMix64. It has no state, so a token depends on nothing but its request and position."""
    z = (draw.seed + ((attempt << 32) + draw.position + 1) * 0x9E3779B97F4A7C15) & _BITS
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _BITS
    z = (z ^ z >> 27) * 0x94D049BB133111EB & _BITS
    return (((z ^ z >> 31) >> 11) + 1) / 2**53
