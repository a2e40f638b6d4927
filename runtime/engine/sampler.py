"""A request's sampling state and logits processors: bias, penalties, bans and `min_tokens`."""

import copy
import hashlib
import math
import os
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from aotpack.runtime.engine.banned_tokens import BannedTokens
from aotpack.runtime.engine.topk_topp_sampler import top_tokens
from aotpack.runtime.errors import EngineError
from aotpack.runtime.params.sampling import SamplingParams
from aotpack.runtime.targets import Array, Draw

GREEDY_BELOW = 1e-5  # a temperature
NOT_FINITE_MESSAGE = "the model's logits for this request are not finite (NaN or infinity)"


class Sampler:
    """One completion's sampling state. `params` has had its defaults filled in."""

    def __init__(
        self,
        params: SamplingParams,
        index: int,
        prompt: Sequence[int],
        stop_ids: Collection[int],
        banned: BannedTokens | None = None,
    ) -> None:
        self._banned = banned
        self._recent: tuple[int, ...] = ()  # which a banned word may begin with
        self._params = params
        self._stop_ids = list(stop_ids)
        self._seed = _seed(params.seed, index)
        temperature = params.temperature or 0
        self._draw_settings = (
            min(max(params.top_k or 0, 0), 2**31),
            temperature if temperature >= GREEDY_BELOW else 0,
            1 if params.top_p is None else params.top_p,
            params.min_p or 0,
        )
        self._penalized = params.repetition_penalty != 1
        self._counted = bool(params.frequency_penalty or params.presence_penalty)
        self._seen = set(prompt) if self._penalized else set()
        self._seen_ids = _ids(self._seen)
        self._counts: Counter[int] = Counter()
        self._sampled = 0
        self.adjusts = bool(
            params.logit_bias or params.min_tokens or self._penalized or self._counted or banned
        )

    def adjust(self, logits: Array) -> None:
        """Applies the bias and the penalties, in place."""
        params = self._params
        if params.logit_bias:
            biased, biases = self._biases
            logits[biased] += biases
        if self._penalized:
            values, penalty = logits[self._seen_ids], np.float32(params.repetition_penalty)
            logits[self._seen_ids] = np.where(values > 0, values / penalty, values * penalty)
        if self._counted:
            counts = _ids(self._counts.values())
            logits[_ids(self._counts)] -= (
                params.frequency_penalty * counts + params.presence_penalty
            )
        if self._banned:
            require_finite(logits.max())  # the mask could hide a NaN
            self._banned.mask(logits, self._recent)
        if self._sampled < params.min_tokens:
            stops = logits[self._stop_ids]
            require_finite(stops.max(initial=0))  # it is about to be hidden
            logits[self._stop_ids] = -np.inf
            if logits.max() == -np.inf:  # a grammar has left no other way
                logits[self._stop_ids] = stops

    def next_draw(self, row: int, ahead: int = 0) -> Draw:
        return Draw(self._seed, self._sampled + ahead, row, *self._draw_settings)

    def record(self, token: int) -> None:
        self._sampled += 1
        if self._banned and self._banned.longest_start:
            self._recent = (*self._recent, token)[-self._banned.longest_start :]
        if self._counted:
            self._counts[token] += 1
        if self._penalized and token not in self._seen:
            self._seen.add(token)
            self._seen_ids = np.append(self._seen_ids, token)

    def fork(self) -> "Sampler":
        fork = copy.copy(self)
        fork._seen, fork._counts = self._seen.copy(), self._counts.copy()
        return fork

    @cached_property
    def _biases(self) -> tuple[Array, Array]:
        bias = self._params.logit_bias
        return _ids(bias), np.fromiter(bias.values(), np.float64, len(bias))


def logprobs_of(logits: Array, token: int, alternatives: int) -> tuple[float, dict[int, float]]:
    """The log-probability of `token`, and those of the likeliest tokens, best first."""
    peak = require_finite(logits.max())
    normalizer = peak + math.log(np.exp(logits - peak).sum(dtype=np.float64))
    best = top_tokens(logits, alternatives).tolist() if alternatives else []
    return float(logits[token]) - normalizer, {i: float(logits[i]) - normalizer for i in best}


def require_finite(peak: float) -> float:
    if not math.isfinite(peak):
        raise EngineError(NOT_FINITE_MESSAGE)
    return float(peak)


def _seed(seed: int | None, index: int) -> int:
    """Hashed, so that nearby seeds, and one seed's completions, have nothing in common."""
    source = os.urandom(16) if seed is None else f"{seed % 2**64} {index}".encode()
    return int.from_bytes(hashlib.sha256(source).digest()[:8])


def _ids(values: Collection[int]) -> Array:
    return np.fromiter(values, np.intp, len(values))
