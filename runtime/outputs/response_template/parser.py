"""Splits a streamed message into a response template's fields."""

import json
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from aotpack.runtime.outputs.call_arguments import Schemas, arguments_of, declared_types, typed
from aotpack.runtime.outputs.call_reader import DeltaToolCall
from aotpack.runtime.outputs.message_form import REASONING_KEYS
from aotpack.runtime.outputs.message_parser import DeltaMessage
from aotpack.runtime.outputs.response_template.contents import value_of
from aotpack.runtime.outputs.response_template.fields import Delimiter, Field, ResponseTemplate

_LOOKBEHIND = 256  # characters that a pattern may see before its match
_SHORT = 256  # characters that are searched again with each new piece
# A checkpoint's pattern can take any time. Past this budget, the rest of the message is text.
_SECONDS, _SECONDS_PER_CHARACTER = 0.5, 1e-5


class ResponseParser:
    """Text fields stream, and a call comes whole at its end. One that cannot be read is text."""

    def __init__(
        self,
        template: ResponseTemplate,
        prompt: str,
        schemas: Schemas,
        *,
        allows_several: bool = True,
        endings: Collection[str] = (),
    ) -> None:
        """A template may look for one of `endings`, the texts of the model's end tokens."""
        fields = [field for field in template.fields if schemas or field.name != "tool_calls"]
        self._explicit = [field for field in fields if field.opening]
        self._implicit = next((field for field in fields if not field.opening), None)
        self._schemas, self._allows_several, self._endings = schemas, allows_several, endings
        self._seconds_left = _SECONDS
        self._text, self._at = "", 0
        with suppress(TimeoutError):
            anchors = list(template.anchor.pattern.finditer(prompt, timeout=_SECONDS))
            self._text = prompt[anchors[-1].end() :] if anchors else ""
        self._given = len(self._text)  # what the prompt has written is not sent back
        self._arrived: list[str] = []
        self._arrived_length = 0
        self._matches: dict[Any, Any] = {}  # each pattern's next
        self._written: set[str] = set()
        self._count = 0
        self._thoughts: list[str] = []
        self._content: list[str] = []
        self._calls: list[DeltaToolCall] = []
        self._enter(self._implicit)

    def push(self, text: str, final: bool) -> DeltaMessage:
        self._arrived.append(text)
        self._arrived_length += len(text)
        self._seconds_left += _SECONDS_PER_CHARACTER * max(len(text), 64)
        # A long undecided match is searched again only as it grows by a share, to stay linear.
        held = len(self._text) - self._at
        if final or held <= _SHORT or self._arrived_length > held // 8:
            dropped = max(0, self._at - _LOOKBEHIND)
            self._text = "".join([self._text[dropped:], *self._arrived])
            self._at, self._given = self._at - dropped, self._given - dropped
            self._arrived, self._arrived_length, self._matches = [], 0, {}
            self._read(final)
        delta = DeltaMessage("".join(self._thoughts), "".join(self._content), self._calls)
        self._thoughts, self._content, self._calls = [], [], []
        return delta

    def _read(self, final: bool) -> None:
        empty_matches: set[tuple[int, Delimiter]] = set()  # each counts once, or it would loop
        while True:
            found, field, delimiter, undecided = self._next_delimiter(final, empty_matches)
            if not found:
                break
            self._advance(found.start())
            if found.start() == found.end():
                empty_matches.add((found.start(), delimiter))
            captures = {key: value for key, value in found.groupdict().items() if value is not None}
            self._at = found.end()
            if delimiter is field.opening:
                self._leave()
                self._enter(field, found[0], captures)
            else:
                self._captures |= captures
                self._leave(found[0])
        if final:
            ending = next((each for each in self._endings if self._text.endswith(each)), "")
            self._advance(len(self._text) - len(ending))
            self._leave()
        else:
            self._advance(undecided)

    def _next_delimiter(self, final: bool, passed: Collection[tuple[int, Delimiter]]) -> Any:
        """The first sure match with its field and delimiter, and where an unsure one begins."""
        field = self._field
        watched = [(field, field.closing)] if field else []
        if field is self._implicit:
            watched = [(each, each.opening) for each in self._explicit] + watched
        sure, undecided = [], len(self._text)
        for owner, delimiter in watched:
            if not delimiter:
                continue
            if not final and (begun := self._search(delimiter.unfinished, partial=True)):
                undecided = min(undecided, begun.start())
            if not (found := self._search(delimiter.pattern, partial=not final)):
                continue
            if not final and (found.partial or self._needs_the_end(delimiter, found)):
                undecided = min(undecided, found.start())
            elif (found.start(), delimiter) not in passed:
                sure.append((found, owner, delimiter))
        first = min(sure, key=lambda each: (each[0].start(), -each[0].end()), default=None)
        if first and (final or first[0].start() < undecided):
            return (*first, undecided)
        return None, None, None, undecided

    def _search(self, pattern: Any, partial: bool) -> Any:
        known = self._matches.get(pattern)
        if pattern in self._matches and (not known or known.start() >= self._at):
            return known
        found, started = None, time.thread_time()
        if (seconds := self._seconds_left) > 0:
            try:
                found = pattern.search(self._text, self._at, partial=partial, timeout=seconds)
            except TimeoutError:
                self._seconds_left = float("-inf")
        self._seconds_left -= time.thread_time() - started
        self._matches[pattern] = found
        return found

    def _needs_the_end(self, delimiter: Delimiter, found: Any) -> bool:
        """`$` also matches before a last line break."""
        return (
            "$" in delimiter.pattern.pattern and self._text[found.end() : found.end() + 2] == "\n"
        )

    def _enter(
        self, field: Field | None, opening: str = "", captures: dict[str, str] | None = None
    ) -> None:
        self._field, self._opening, self._captures = field, opening, captures or {}
        self._body: list[str] = []  # of a text field, only the blanks that may be its last
        self._has_text = False

    def _advance(self, end: int) -> None:
        start, self._at = self._at, max(self._at, end)
        if not (field := self._field) or end <= start:
            return
        if not _streams(field):
            self._body.append(self._text[start:end])
            return
        self._has_text |= bool(self._text[start : max(0, min(end, self._given))].strip())
        text = self._text[max(start, self._given) : end]
        if field.spec.get("content_args", {}).get("strip", True):
            text = text if self._has_text else text.lstrip()
            kept = text.rstrip()
            if not kept:
                self._body.append(text)
                return
            text, self._body = "".join([*self._body, kept]), [text[len(kept) :]]
        self._write(field, text)

    def _write(self, field: Field, text: str) -> None:
        if not text:
            return
        if not self._has_text and field.name in self._written:
            text = (field.spec.get("join") or "") + text
        self._has_text = True
        self._written.add(field.name)
        if field.name == "content":
            self._content.append(text)
        elif field.name in REASONING_KEYS:
            self._thoughts.append(text)

    def _leave(self, closing: str = "") -> None:
        field, body = self._field, "".join(self._body)
        if field and not _streams(field) and (body or field.opening) and self._at > self._given:
            try:
                value = value_of(body, field.spec, self._captures)
                if field.name == "tool_calls":
                    self._add_calls(value if isinstance(value, list) else [value], field)
                else:
                    self._write(field, value if isinstance(value, str) else json.dumps(value))
            except ValueError:
                for ending in self._endings:
                    closing = closing.removesuffix(ending)
                self._content.append(self._opening + body + closing)
        self._enter(self._implicit)

    def _add_calls(self, values: list[Any], field: Field) -> None:
        calls = [self._call(value, field) for value in values]
        for name, arguments in calls:
            if self._allows_several or not self._count:
                self._calls.append(DeltaToolCall(self._count, name, arguments))
                self._count += 1

    def _call(self, value: Any, field: Field) -> tuple[str, str]:
        function = value.get("function", value) if isinstance(value, dict) else None
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
            raise ValueError("it has no name")
        if (arguments := arguments_of(function.get("arguments"))) is None:
            raise ValueError("its arguments are not an object")
        if "value_parser_by" not in field.spec.get(
            "content_args", {}
        ):  # else the model has typed them
            schema = self._schemas.get(name, {})
            for key, item in arguments.items():
                if isinstance(item, str) and (types := declared_types(schema, key)):
                    is_quoted = field.spec.get("content") in ("json", "python-call-list")
                    arguments[key] = item if is_quoted and "string" in types else typed(item, types)
        return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)


def _streams(field: Field) -> bool:
    is_text = field.spec.get("content", "text") == "text" and field.spec.get("transform") is None
    return is_text and field.name != "tool_calls"
