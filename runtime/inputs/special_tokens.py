"""Lets only the chat template write special tokens (--split-special-tokens)."""

import json
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from tokenizers import Tokenizer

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
        added, secret = original.get_added_tokens_decoder(), _random_digits()
        special = {
            id_: token
            for id_, token in added.items()
            if token.special or token.content in placeholders
        }
        self._aliases = {token.content: f"<{secret}{id_}>" for id_, token in special.items()}
        # Whether the tokenizer finds one of these depends on what stands beside it.
        self._contextual = {
            id_: token.content
            for id_, token in special.items()
            if token.normalized or token.single_word
        }
        self._alias = re.compile(rf"<{secret}([0-9]+)>")
        self.tokenizer = _renamed(original, self._aliases)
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

    def with_aliases(self, rendered: str) -> str:
        """The text for `tokenizer`, from what the template made of escaped messages."""
        text = self._special.sub(lambda found: self._aliases[found[0]], rendered)
        for character, escape in self._escapes.items():
            text = text.replace(escape, character)
        return self._without_missed_aliases(text) if self._contextual else text

    def _without_missed_aliases(self, text: str) -> str:
        """An alias that the tokenizer would take for text gets its own spelling back."""
        valid = text.encode(errors="replace").decode()  # a lone surrogate is refused later
        encoding = self.tokenizer.encode(valid, add_special_tokens=False)
        found = {
            place
            for id_, span in zip(encoding.ids, encoding.offsets, strict=True)
            if id_ in self._contextual
            for place in range(*span)
        }

        def spelled(alias: re.Match[str]) -> str:
            is_found = alias.start() in found
            return alias[0] if is_found else self._contextual.get(int(alias[1]), alias[0])

        return self._alias.sub(spelled, text)

    def _overlaps_special(self, tag: str) -> bool:
        return any(tag in text or text in tag for text in self._aliases)


def _renamed(tokenizer: Tokenizer, names: Mapping[str, str]) -> Tokenizer:
    """In the vocabulary too, since one such as Unigram's finds special tokens by itself."""
    described = json.loads(tokenizer.to_str())
    for token in described["added_tokens"]:
        token["content"] = names.get(token["content"], token["content"])
    model = described["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(text, text): id_ for text, id_ in model["vocab"].items()}
    else:
        model["vocab"] = [(names.get(text, text), score) for text, score in model["vocab"]]
    if unknown := model.get("unk_token"):
        model["unk_token"] = names.get(unknown, unknown)
    if merges := model.get("merges"):
        model["merges"] = [(a, b) for a, b in merges if names.keys().isdisjoint((a, b, a + b))]
    return Tokenizer.from_str(json.dumps(described))


def _any_of(texts: Collection[str]) -> str:
    """A pattern that prefers the longest, as the tokenizer does. For none, it matches nothing."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _random_digits() -> str:
    return f"{secrets.randbits(64):020}"
