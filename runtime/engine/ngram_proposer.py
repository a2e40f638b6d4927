"""Guesses a completion's next tokens from what followed its last few when they came before."""

import sys
from collections.abc import Sequence
from itertools import cycle, islice

from aotpack.runtime.params.speculation import SpeculativeConfig

_STEP_IN_ROWS = 12  # what a step costs before its first row: on a CPU, and more elsewhere
_MEMORY = 0.95  # what is left of the record after each token that is added to it


class NgramProposer:
    """Drafts a token only while its chance of being kept outweighs the cost of its row.

    The chance comes from the record of its guesses, which it makes even when it drafts none.
    """

    def __init__(self, settings: SpeculativeConfig) -> None:
        self._settings = settings
        self._text = ""  # a character for each token, as nothing searches faster than str
        self._guess: list[int] = []  # of what follows the text
        self._hits, self._guesses = 1.0, 2.0

    def propose(self, token_ids: Sequence[int], room: int, requests: int) -> list[int]:
        """Call it after each step. A row costs more, the more `requests` wait for it."""
        new = token_ids[len(self._text) :]
        self._learn(new)
        self._text += "".join([chr(token % sys.maxunicode) for token in new])
        if (start := self._after_longest_match()) is None:
            self._guess = []
            return []
        longest = self._settings.num_speculative_tokens
        # What runs into the end of the text is taken to repeat.
        self._guess = list(islice(cycle(token_ids[start : start + longest]), longest))
        chance, cost = self._hits / self._guesses, requests / (requests + _STEP_IN_ROWS)
        return [token for n, token in enumerate(self._guess[:room], 1) if chance**n > cost]

    def _learn(self, new: Sequence[int]) -> None:
        for guessed, token in zip(self._guess, new, strict=False):
            self._hits = self._hits * _MEMORY + (guessed == token)
            self._guesses = self._guesses * _MEMORY + 1
            if guessed != token:
                return

    def _after_longest_match(self) -> int | None:
        """Where the latest of the longest matches of the text's end ends."""
        text, found = self._text, None
        for size in range(self._settings.prompt_lookup_min, self._settings.prompt_lookup_max + 1):
            if (start := text.rfind(text[-size:], 0, found or -1)) < 0:
                break
            found = start + size
        return found
