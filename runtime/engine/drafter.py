"""Guesses a completion's next tokens from what followed its last few when they came before."""

import sys
from collections.abc import Sequence
from itertools import cycle, islice

from aotpack.runtime.speculation import Speculation

_FIRST_LENGTH = 2
_LONGEST_PAUSE = 32  # steps


class Drafter:
    """A draft that is all right doubles the next one. Each miss in a row doubles a pause."""

    def __init__(self, settings: Speculation) -> None:
        self._settings = settings
        self._text = ""  # a character for each token, as nothing searches faster than str
        self._length = min(_FIRST_LENGTH, settings.num_speculative_tokens)
        self._pause = self._next_pause = 0

    def propose(self, token_ids: Sequence[int], room: int) -> list[int]:
        if self._pause:
            self._pause -= 1
            return []
        self._text += "".join([chr(i % sys.maxunicode) for i in token_ids[len(self._text) :]])
        if (start := self._after_longest_match()) is None:
            return []
        length = min(self._length, room)
        # What runs into the end of the text is taken to repeat.
        return list(islice(cycle(token_ids[start : start + length]), length))

    def learn(self, drafted: int, accepted: int) -> None:
        if accepted == drafted:
            self._length = min(2 * self._length, self._settings.num_speculative_tokens)
        else:
            self._length = max(1, accepted, self._length // 2)
        if accepted:
            self._next_pause = 0
        else:
            self._pause = self._next_pause
            self._next_pause = min(2 * self._pause + 1, _LONGEST_PAUSE)

    def _after_longest_match(self) -> int | None:
        """Where the latest of the longest matches of the text's end ends."""
        text, found = self._text, None
        for size in range(self._settings.prompt_lookup_min, self._settings.prompt_lookup_max + 1):
            if (start := text.rfind(text[-size:], 0, found or -1)) < 0:
                break
            found = start + size
        return found
