"""Chooses the next token from a row of logits."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from aotpack.runtime.errors import EngineError
from aotpack.runtime.sampling_params import SamplingParams
from aotpack.runtime.targets import Array

GREEDY_BELOW = 1e-5  # a temperature
_BUCKET = 256  # a draw picks a bucket and then a token in it, to spare a running sum of all


class Sampler:
    """One completion's sampling state. `params` has had its defaults filled in."""

    def __init__(
        self, params: SamplingParams, index: int, prompt: Sequence[int], stop_ids: Collection[int]
    ) -> None:
        self._params = params
        self._index = index
        self._stop_ids = list(stop_ids)
        self._penalized = params.repetition_penalty != 1
        self._seen = set(prompt) if self._penalized else set()
        self._counts: Counter[int] = Counter()
        self._sampled = 0

    def sample(self, logits: Array) -> int:
        """Leaves `logits` as it was."""
        logits = self._adjusted(logits)
        token = int(logits.argmax())  # the first NaN, if there is one
        require_finite(logits[token])
        if (temperature := self._params.temperature or 0) >= GREEDY_BELOW:
            token = self._draw(logits, logits[token], temperature)
        self._sampled += 1
        self._counts[token] += 1
        self._seen.add(token)
        return token

    def _adjusted(self, logits: Array) -> Array:
        params = self._params
        too_early = self._sampled < params.min_tokens
        counted = params.frequency_penalty or params.presence_penalty
        if not (params.logit_bias or too_early or self._penalized or counted):
            return logits
        logits = logits.copy()
        biased, biases = self._biases
        logits[biased] += biases
        if self._penalized:
            values = logits[ids := _ids(self._seen)]
            penalty = np.float32(params.repetition_penalty)
            logits[ids] = np.where(values > 0, values / penalty, values * penalty)
        if counted:
            counts = _ids(self._counts.values())
            logits[_ids(self._counts)] -= (
                params.frequency_penalty * counts + params.presence_penalty
            )
        if too_early:
            stops = logits[self._stop_ids]
            logits[self._stop_ids] = -np.inf
            if logits.max() == -np.inf:  # a grammar has left no other way
                logits[self._stop_ids] = stops
        return logits

    @cached_property
    def _biases(self) -> tuple[Array, Array]:
        bias = self._params.logit_bias
        return _ids(bias), np.fromiter(bias.values(), np.float64, len(bias))

    def _draw(self, logits: Array, peak: float, temperature: float) -> int:
        params = self._params
        candidates = None
        if params.top_k and 0 < params.top_k < len(logits):
            candidates = top_tokens(logits, params.top_k)
            logits = logits[candidates]
        weights = np.zeros(-(-len(logits) // _BUCKET) * _BUCKET, np.float32)
        used = np.subtract(logits, peak, out=weights[: len(logits)])
        used *= 1 / temperature
        np.exp(used, out=used)
        if params.min_p:
            weights *= weights >= params.min_p
        choice = self._draw_from_nucleus(weights, 1 if params.top_p is None else params.top_p)
        return choice if candidates is None else int(candidates[choice])

    def _draw_from_nucleus(self, weights: Array, top_p: float) -> int:
        """Top-p with no sort: a draw stands if the heavier tokens hold less than `top_p`.

        Otherwise all of the nucleus is among those, and the next draw is from them alone.
        """
        sums = _bucket_sums(weights)
        limit = top_p * sums.sum()
        while True:
            bucket = self._pick(sums)
            choice = bucket * _BUCKET + self._pick(weights.reshape(-1, _BUCKET)[bucket])
            if top_p >= 1 or weights[choice] == 1:
                return choice
            weights *= weights > weights[choice]
            sums = _bucket_sums(weights)
            if sums.sum() < limit:
                return choice

    def _pick(self, weights: Array) -> int:
        totals = weights.cumsum(dtype=np.float64)
        # From above 0 up to the whole, so that a weight of zero is never picked.
        return int(totals.searchsorted((1 - self._random.random()) * totals[-1]))

    @cached_property
    def _random(self) -> "np.random.Generator":
        seed = self._params.seed
        return np.random.default_rng(None if seed is None else [seed % 2**64, self._index])


def logprobs_of(logits: Array, token: int, alternatives: int) -> tuple[float, dict[int, float]]:
    """The log-probability of `token`, and those of the likeliest tokens, best first."""
    peak = require_finite(logits.max())
    normalizer = peak + math.log(np.exp(logits - peak).sum(dtype=np.float64))
    best = top_tokens(logits, alternatives).tolist() if alternatives else []
    return float(logits[token]) - normalizer, {i: float(logits[i]) - normalizer for i in best}


def top_tokens(logits: Array, count: int) -> Array:
    """The ids of the `count` largest logits, largest first, and ties by id."""
    # Each bucket's peak is some token's logit, so the count-th peak is a floor for the answer.
    peaks = np.maximum.reduceat(logits, np.arange(0, len(logits), _BUCKET))
    floor = np.partition(peaks, -count)[-count] if count <= len(peaks) else -np.inf
    ids = np.flatnonzero(logits >= floor)
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]


def require_finite(peak: float) -> float:
    if not math.isfinite(peak):
        raise EngineError("the model's logits for this request are not finite (NaN or infinity)")
    return float(peak)


def _ids(values: Collection[int]) -> Array:
    return np.fromiter(values, np.intp, len(values))


def _bucket_sums(weights: Array) -> Array:
    sums: Array = np.einsum("ij->i", weights.reshape(-1, _BUCKET))  # thrice as fast as sum()
    return sums
