"""Decodes tokens as they arrive."""

import codecs
from collections.abc import Sequence
from functools import cached_property

from tokenizers import Tokenizer

from aotpack.runtime.outputs.token_bytes import INCOMPLETE, plain_anchor, spelled_bytes


class Detokenizer:
    """Never gives out part of a character, and does the same small work for each token.

    A token's text can depend on the one before it, as a leading space does. So it is decoded
    behind an anchor: the token before, or a plain one if that was not whole text.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._anchor_at(list(prompt[-1:]))
        if INCOMPLETE in self._anchor_text:
            self._anchor_at(self._plain_anchor)

    def push(self, token: int) -> str:
        both = self._decode([*self._anchor, token])
        text = both[len(self._anchor_text) :]
        if INCOMPLETE in both:
            self._anchor_at(self._plain_anchor)
            return self._utf8.decode(spelled_bytes(self._tokenizer, token) or text.encode())
        if text or not self._is_dropped(token):
            self._anchor_at([token])
        return self._utf8.decode(text.encode())

    def flush(self) -> str:
        """What is left at the end, where bytes that make no character become U+FFFD."""
        return self._utf8.decode(b"", final=True)

    def _is_dropped(self, token: int) -> bool:
        """Whether it never reaches the decoder: it is skipped, or past the tokenizer's end."""
        if self._tokenizer.id_to_token(token) is None:
            return True
        return self._decode([token]) != self._tokenizer.decode([token], skip_special_tokens=False)

    @cached_property
    def _plain_anchor(self) -> list[int]:
        return plain_anchor(self._tokenizer)

    def _anchor_at(self, tokens: list[int]) -> None:
        self._anchor, self._anchor_text = tokens, self._decode(tokens)

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=self._skip_special)
        return text
