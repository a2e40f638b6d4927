"""A completion as the draft model has it: the tokens so far, and then its guesses."""

import numpy as np

from aotpack.runtime.engine.draft_policy import DraftPolicy
from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.request import Request
from aotpack.runtime.engine.sampler import require_finite
from aotpack.runtime.engine.topk_topp_sampler import sample_tokens
from aotpack.runtime.targets import Array

_USUAL_HIT_RATE = 0.7
_DECAY = 0.95  # of the hit rate's moving average, for each guess
_RECOVERY = 0.005  # towards the usual rate, for each step with no guess, so that it tries again
_MOST_TRUST = 1.5  # a guess's chance is its probability, up to this many times the hit rate


class DraftRequest(Request):
    """Each row of logits adds a guess, until one more is not likely to pay."""

    def __init__(self, target: Generation, vocab_size: int) -> None:
        """`vocab_size` is the main model's."""
        super().__init__(target.prompt, target.listener)
        self.target = target
        self.confirmed = len(self.token_ids)  # the tokens after these are guesses
        self.hit_rate = _USUAL_HIT_RATE
        self.finished = True  # with this draft
        self._vocab_size = vocab_size

    def follow_target(self) -> int:
        """Replaces the guesses with the tokens that came. Returns how much of its work is good."""
        guesses, new = self.token_ids[self.confirmed :], self.target.token_ids[self.confirmed :]
        if not guesses:
            self.hit_rate += (_USUAL_HIT_RATE - self.hit_rate) * _RECOVERY
        agreed = self.confirmed
        for guess, token in zip(guesses, new, strict=False):
            self.hit_rate += ((guess == token) - self.hit_rate) * (1 - _DECAY)
            if guess != token:
                break
            agreed += 1
        self.token_ids[self.confirmed :] = new
        self.confirmed = len(self.token_ids)
        self.first_wanted = self.confirmed - 1
        self.drafts = []
        return min(self.computed, agreed, self.first_wanted)

    def begin_draft(self, longest: int, policy: DraftPolicy) -> None:
        self._longest, self._policy = longest, policy
        self._sampler, self._constraint = self.target.fork_sampling()
        self._chance = 1.0  # that all of the drafts are accepted
        self.finished = False

    def consume(self, rows: Array) -> None:
        # Either model's vocabulary may be padded further than the other's.
        logits = np.full(self._vocab_size, -np.inf, np.float32)
        logits[: rows.shape[1]] = rows[0, : self._vocab_size]
        require_finite(logits.max())
        if self._constraint:
            self._constraint.mask(logits)
        self._sampler.adjust(logits)
        peak = require_finite(logits.max())
        # The main model will draw with the same random numbers, which makes agreement likely.
        (token,) = sample_tokens(logits[None], [self._sampler.next_draw(0)])
        weights = np.exp(logits - peak)
        self._chance *= min(float(weights[token] / weights.sum()), self.hit_rate * _MOST_TRUST)
        self.token_ids.append(token)
        self.first_wanted += 1
        self.finished = not self._extend_draft(token)

    def report(self) -> None:
        self.finished = True
        self.target.drafts = self.drafts

    def _extend_draft(self, token: int) -> bool:
        """Returns whether to guess again. No row is needed after an answer's last token."""
        if token in self.target.stop_ids or not self._policy.is_worth_checking(self._chance):
            return False
        self._sampler.record(token)
        if self._constraint:
            self._constraint.advance(token)
            if self._constraint.is_complete:
                return False
        self.drafts.append(token)
        has_room = len(self.drafts) < self._longest
        return has_room and self._policy.is_worth_drafting(self._chance * self.hit_rate)
