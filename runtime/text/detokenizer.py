"""Decodes tokens as they arrive."""

from collections.abc import Sequence

from tokenizers import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Never gives out part of a character.

    A token's text can depend on the one before it, as a leading space does. So the pending tokens
    are decoded behind an anchor: the last tokens that gave whole text.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._anchor_at(list(prompt[-1:]))
        if _INCOMPLETE in self._anchor_text:
            # Any whole token serves as well as the tail of a character.
            self._anchor_at(tokenizer.encode("a", add_special_tokens=False).ids)

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        whole = text.rstrip(_INCOMPLETE)
        new = whole[self._given :]
        self._given += len(new)
        if text and whole == text:
            self._anchor_at(self._pending)
        elif self._is_dropped(token):  # or a long run of them would be decoded over and over
            self._pending.pop()
        return new

    def flush(self) -> str:
        """What is left at the end, where bytes that make no character become U+FFFD."""
        return self._pending_text()[self._given :] if self._pending else ""

    def _is_dropped(self, token: int) -> bool:
        """Whether it never reaches the decoder: it is skipped, or past the tokenizer's end."""
        if self._tokenizer.id_to_token(token) is None:
            return True
        return self._decode([token]) != self._tokenizer.decode([token], skip_special_tokens=False)

    def _anchor_at(self, tokens: list[int]) -> None:
        self._anchor, self._anchor_text = tokens, self._decode(tokens)
        self._pending: list[int] = []
        self._given = 0  # characters of the pending text

    def _pending_text(self) -> str:
        text = self._decode(self._anchor + self._pending)
        if text.startswith(self._anchor_text):
            return text[len(self._anchor_text) :]
        # A byte-fallback decoder spoils a whole run of bytes when its end is incomplete.
        return self._decode(self._pending)

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=self._skip_special)
        return text
