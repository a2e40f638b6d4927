"""Speculative decoding by prompt lookup: drafts what followed the last n-gram before."""

import logging
import sys
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any
from weakref import WeakKeyDictionary

from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.scheduler import Chunk
from aotpack.runtime.params.engine import SpeculativeConfig, parse_speculative_config

_STEP_IN_ROWS = 12  # a step's fixed cost: this on a CPU, and more elsewhere
_DECAY = 0.95  # of the hit rate's moving average, for each token

logger = logging.getLogger("aotpack")


class SpecDecoder:
    """Keeps a proposer for each request, and counts the drafts that were accepted."""

    def __init__(self, config: Mapping[str, Any] | None, is_recurrent: bool) -> None:
        self._config = parse_speculative_config(config)
        if self._config and is_recurrent:
            logger.info("Speculation is off, as recurrent state cannot go back to before a draft.")
            self._config = None
        self._proposers = WeakKeyDictionary[Generation, NgramProposer]()
        self.drafts = self.draft_tokens = 0
        self.accepted_per_pos = [0] * (self._config.num_speculative_tokens if self._config else 0)

    def update(self, chunk: Chunk, new_tokens: int, running: int) -> int:
        """Gives the request its next drafts. Returns how many of the chunk's were rejected."""
        if not (self._config and new_tokens and isinstance(request := chunk.request, Generation)):
            return 0
        drafted, accepted = chunk.end - (len(request.token_ids) - new_tokens), new_tokens - 1
        self.drafts += drafted > 0
        self.draft_tokens += drafted
        for position in range(accepted):
            self.accepted_per_pos[position] += 1
        if not request.finished:
            if not (proposer := self._proposers.get(request)):
                proposer = self._proposers[request] = NgramProposer(self._config)
            request.drafts = proposer.propose(request.token_ids, request.room - 1, running)
        return drafted - accepted


class NgramProposer:
    """Drafts a token only while its chance of acceptance outweighs the cost of its row.

    The chance is the hit rate of its guesses, which it makes even when it drafts none.
    """

    def __init__(self, config: SpeculativeConfig) -> None:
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
        chance, cost = self._hits / self._guesses, requests / (requests + _STEP_IN_ROWS)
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
