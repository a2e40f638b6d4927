"""Lets only the chat template write special tokens (--split-special-tokens)."""

import json
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer

_TAG = re.compile(r"""<[^<>\s'"]+>|\[[^\[\]\s'"]+\]""")


class SpecialTokenSplitter:
    """Works in three steps, so that a prompt which holds no such text gets its usual ids.

    1. `escaped` hides each character of the messages that could begin a special token. So none
       can be put together from two parts, or around what a template cuts out.
    2. After rendering, any special token is the template's. `with_aliases` gives it a secret
       name, and brings the hidden characters back.
    3. `tokenizer` knows special tokens by their secret names alone.
    """

    def __init__(self, original: Tokenizer, template: str, placeholders: Collection[str]) -> None:
        """An image's placeholder counts as special, whatever the tokenizer says."""
        self.tokenizer = Tokenizer.from_str(described := original.to_str())
        self.tokenizer.model = original.model  # one vocabulary serves both
        added = original.get_added_tokens_decoder()
        special = {i: t for i, t in added.items() if t.special or t.content in placeholders}
        self.tokenizer.add_special_tokens([t for t in special.values() if not t.special])
        self.tokenizer.encode_special_tokens = True

        secret = _random_digits()
        self._texts = {id_: token.content for id_, token in special.items()}
        self._aliases = {text: f"<{secret}{id_}>" for id_, text in self._texts.items()}
        self.tokenizer.add_tokens([_renamed(t, self._aliases[t.content]) for t in special.values()])
        self._ids = {
            self.tokenizer.token_to_id(self._aliases[text]): id_
            for id_, text in self._texts.items()
        }
        model = json.loads(described)["model"]
        self._unknown = model.get("unk_id", original.token_to_id(model.get("unk_token") or ""))
        self._special = re.compile(_any_of(self._aliases))

        # Digits pass unchanged through any filter of a template's, such as tojson or lower.
        self._escapes = {text[0]: _random_digits() for text in self._aliases}
        # A template may look for its own plain tags, such as </think>, in a message.
        tags = {tag for tag in _TAG.findall(template) if not self._overlaps_special(tag)}
        # A letter or a blank is hidden only where it does begin one, since roles are words too.
        marks = {first for first in self._escapes if not (first.isalnum() or first.isspace())}
        words = [text for text in self._aliases if text[0] not in marks]
        self._risky = re.compile(
            f"(?P<tag>{_any_of(tags)})|{_any_of(marks)}|(?={_any_of(words)}).", re.DOTALL
        )

    def escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._risky.sub(lambda found: found["tag"] or self._escapes[found[0]], value)
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escaped(item) for item in value]
        return value

    def unescaped(self, text: str) -> str:
        for character, escape in self._escapes.items():
            text = text.replace(escape, character)
        return text

    def with_aliases(self, rendered: str) -> str:
        """The text for `tokenizer`, from what the template made of escaped messages."""
        return self.unescaped(self._special.sub(lambda found: self._aliases[found[0]], rendered))

    def true_ids(self, ids: list[int]) -> list[int]:
        """From what `tokenizer` made of that text."""
        true: list[int] = []
        for id_ in ids:
            # A vocabulary such as Unigram's holds special tokens as pieces, and finds them itself.
            was_found = id_ in self._texts and id_ != self._unknown
            true += self._spelled(id_) if was_found else [self._ids.get(id_, id_)]
        return true

    def _spelled(self, id_: int) -> list[int]:
        tokenize = self.tokenizer.model.tokenize
        return [piece.id for character in self._texts[id_] for piece in tokenize(character)]

    def _overlaps_special(self, tag: str) -> bool:
        return any(tag in text or text in tag for text in self._aliases)


def _renamed(token: AddedToken, name: str) -> AddedToken:
    return AddedToken(
        name,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        normalized=token.normalized,
    )


def _any_of(texts: Collection[str]) -> str:
    """A pattern that prefers the longest, as the tokenizer does. For none, it matches nothing."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _random_digits() -> str:
    return f"{secrets.randbits(64):020}"
