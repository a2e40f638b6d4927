"""Text that arrives in pieces, for parsers that are written as if it were all there.

A parser is a generator, which yields whenever it needs more text. So it reads each character about
once, and finds the same however the text is split.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

_BLANKS = re.compile(r"\s*")
_MOST_BLANKS_HELD = 64
# Wrong guesses may read the text this many times over, which keeps a parser linear.
_REREADINGS, _FREE_CHARACTERS = 8, 1 << 14


class TextStream:
    def __init__(self) -> None:
        self._is_final = False
        self._text, self._at = "", 0
        self._earlier: list[str] = []  # what came before `_text`
        self._earlier_length = 0
        self._reread = 0

    def feed(self, text: str, final: bool) -> None:
        if self._at:
            self._earlier.append(self._text[: self._at])
            self._earlier_length += self._at
        self._text, self._at, self._is_final = self._text[self._at :] + text, 0, final

    @property
    def place(self) -> int:
        return self._earlier_length + self._at

    def rewind(self, place: int) -> None:
        pieces = [self._text]
        while self._earlier_length > place:
            pieces.append(self._earlier.pop())
            self._earlier_length -= len(pieces[-1])
        self._text, self._at = "".join(reversed(pieces)), place - self._earlier_length

    @property
    def may_guess(self) -> bool:
        """False while there have been too many long guesses that were wrong."""
        return self._reread <= _REREADINGS * self.place + _FREE_CHARACTERS

    def take_back_guess(self, place: int) -> None:
        self._reread += self.place - place
        self.rewind(place)

    def retry_from(self, place: int) -> bool:
        """Rewinds after a wrong guess, unless there have been too many long ones."""
        if may_retry := self.may_guess:
            self.take_back_guess(place)
        return may_retry

    def since(self, place: int) -> str:
        length = self.place - place
        self.rewind(place)
        return self._take(length)

    def take(self, length: int) -> Reading[str]:
        """Gives less only at the end."""
        while len(self._text) - self._at < length and not self._is_final:
            yield
        return self._take(length)

    def is_at(self, literal: str) -> Reading[bool]:
        while not self._text.startswith(literal, self._at):
            ahead = self._text[self._at : self._at + len(literal)]
            if self._is_final or not literal.startswith(ahead):
                return False
            yield
        return True

    def skip(self, literal: str) -> Reading[bool]:
        if found := (yield from self.is_at(literal)):
            self._at += len(literal)
        return found

    def skip_mark(self, mark: str, or_end: bool = False) -> Reading[bool]:
        """Like `skip`, but blanks do not count. With `or_end`, the text may end inside the mark."""
        start = self.place
        for character in "".join(mark.split()):
            yield from self.run()
            if (found := (yield from self.take(1))) != character:
                if or_end and not found:
                    return True
                self.rewind(start)
                return False
        return True

    def is_at_mark(self, mark: str, or_end: bool = False) -> Reading[bool]:
        start = self.place
        found = yield from self.skip_mark(mark, or_end)
        self.rewind(start)
        return found

    def skip_past(self, tag: str, limit: int) -> Reading[bool]:
        """Only if the tag begins within `limit` characters."""
        start = self.place
        while not (yield from self.skip(tag)):
            if self.place - start == limit or not (yield from self.take(1)):
                self.rewind(start)
                return False
        return True

    def run(self, characters: re.Pattern[str] = _BLANKS) -> Reading[str]:
        """Takes what a pattern of the form `[...]*` matches."""
        pieces = []
        while True:
            found = characters.match(self._text, self._at)
            pieces.append(self._take(found.end() - self._at if found else 0))
            if self._at < len(self._text) or self._is_final:
                return "".join(pieces)
            yield

    def until(self, tags: tuple[str, ...], emit: Emit, trims: bool = False) -> Reading[str]:
        """Emits the text before the first of the tags, and gives that tag, or "" at the end.

        The tag stays unread. If it `trims`, so do the blanks before it.
        """
        while True:
            found = _any_of(tags).search(self._text, self._at)
            end = found.start() if found else len(self._text)
            if not self._is_final and (begun := self._begun(tags, end)) is not None:
                found, end = None, begun
            if trims and (found or not self._is_final):
                last = self._text[max(self._at, end - _MOST_BLANKS_HELD) : end]
                end -= len(last) - len(last.rstrip())
            if end > self._at:
                emit(self._take(end - self._at))
            if found or self._is_final:
                return found[0] if found else ""
            yield

    def _begun(self, tags: tuple[str, ...], latest: int) -> int | None:
        """The first place, up to `latest`, where the text may end in part of a tag."""
        earliest = max(self._at, len(self._text) - max(map(len, tags), default=0) + 1)
        for place in range(earliest, latest + 1):
            rest = self._text[place:]
            if any(tag.startswith(rest) and tag != rest for tag in tags):
                return place
        return None

    def _take(self, length: int) -> str:
        taken = self._text[self._at : self._at + length]
        self._at += len(taken)
        return taken


@lru_cache(maxsize=256)
def _any_of(tags: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tags, key=len, reverse=True))) or "(?!)")
