"""Drafts by prompt lookup: what followed the last n-gram before."""

import sys
from collections.abc import Sequence
from itertools import cycle, islice

from aotpack.runtime.engine.draft_policy import STEP_IN_ROWS
from aotpack.runtime.params.speculative import NgramConfig

_DECAY = 0.95  # of the hit rate's moving average, for each token


class NgramProposer:
    """Drafts a token only while its chance of acceptance outweighs the cost of its row.

    The chance is the hit rate of its guesses, which it makes even when it drafts none.
    """

    def __init__(self, config: NgramConfig) -> None:
        self._config = config
        self._text = ""  # a character for each token, as nothing searches faster than str
        self._guess: list[int] = []  # of what follows the text
        self._hits, self._guesses = 1.0, 2.0

    def propose(self, token_ids: Sequence[int], room: int, requests: int) -> list[int]:
        """Call it after each step. A row costs more, the more `requests` wait for it."""
        new = token_ids[len(self._text) :]
        self._update_hit_rate(new)
        self._text += "".join([chr(token % sys.maxunicode) for token in new])
        if (start := self._after_longest_match()) is None:
            self._guess = []
            return []
        longest = self._config.num_speculative_tokens
        # What runs into the end of the text is taken to repeat.
        self._guess = list(islice(cycle(token_ids[start : start + longest]), longest))
        chance, cost = self._hits / self._guesses, requests / (requests + STEP_IN_ROWS)
        return [token for n, token in enumerate(self._guess[:room], 1) if chance**n > cost]

    def _update_hit_rate(self, new: Sequence[int]) -> None:
        for guessed, token in zip(self._guess, new, strict=False):
            self._hits = self._hits * _DECAY + (guessed == token)
            self._guesses = self._guesses * _DECAY + 1
            if guessed != token:
                return

    def _after_longest_match(self) -> int | None:
        """The position after the longest earlier match of the suffix. Of equals, the latest."""
        text, found = self._text, None
        for size in range(self._config.prompt_lookup_min, self._config.prompt_lookup_max + 1):
            if (start := text.rfind(text[-size:], 0, found or -1)) < 0:
                break
            found = start + size
        return found
