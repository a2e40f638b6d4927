"""The tokens that `allowed_token_ids` and `bad_words` rule out."""

from collections.abc import Iterable, Sequence

import numpy as np
from tokenizers import Tokenizer

from aotpack.runtime.errors import RequestError
from aotpack.runtime.params.sampling import SamplingParams
from aotpack.runtime.targets import Array


class BannedTokens:
    def __init__(self, allowed: Sequence[int] | None, bad_words: Iterable[Sequence[int]]) -> None:
        self._allowed = None if allowed is None else np.array(allowed, np.intp)
        self._endings: dict[tuple[int, ...], list[int]] = {}  # by what comes before them
        for *start, last in bad_words:
            self._endings.setdefault(tuple(start), []).append(last)
        self._start_lengths = {len(start) for start in self._endings}
        self.longest_start = max(self._start_lengths, default=0)

    @classmethod
    def of(cls, params: SamplingParams, tokenizer: Tokenizer) -> "BannedTokens | None":
        """A word is banned as it is spelled at the start of a text, and as it is after a space."""
        if params.allowed_token_ids is None and not params.bad_words:
            return None
        texts = [space + word.lstrip() for word in params.bad_words for space in ("", " ")]
        words = (each.ids for each in tokenizer.encode_batch(texts, add_special_tokens=False))
        return cls(params.allowed_token_ids, filter(None, words))

    def mask(self, logits: Array, recent: tuple[int, ...]) -> None:
        """In place. `recent` has the answer's last tokens, up to `longest_start` of them."""
        if self._allowed is not None:
            kept = logits[self._allowed]
            logits[:] = -np.inf
            logits[self._allowed] = kept
        for length in self._start_lengths:
            if length <= len(recent):
                logits[self._endings.get(recent[len(recent) - length :], [])] = -np.inf
        if logits.max() == -np.inf:
            field = "bad_words" if self._allowed is None else "allowed_token_ids"
            raise RequestError(f"{field} leaves no token that the answer may go on with", field)
