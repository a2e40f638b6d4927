"""Reads the tool calls that stand at one place in a stream."""

import json
import re
from dataclasses import dataclass
from typing import Any

from aotpack.runtime.outputs.call_arguments import (
    Schemas,
    arguments_of,
    declared_types,
    json_value,
    loose_json_value,
    python_arguments,
    typed,
)
from aotpack.runtime.outputs.message_form import TAG, CallForm, Pairs
from aotpack.runtime.outputs.text_stream import Emit, Reading, TextStream

LONGEST_HEADER = 256
_NAME = re.compile(r"[\w.:/-]*")
_JSON_NAME = re.compile(r'[^"\\<]*')
_KEY = re.compile(r'[^<>"\n]*')
_CLOSING_PARTS = re.compile(rf"{TAG.pattern}|`+|\S")


@dataclass
class DeltaToolCall:
    index: int
    name: str | None  # in a call's first piece only
    arguments: str


class CallReader:
    """JSON arguments stream once the call's name is known. Any others come whole at their end."""

    def __init__(
        self,
        stream: TextStream,
        schemas: Schemas,
        *,
        is_constrained: bool = False,
        reasoning_end: str | None = None,
    ) -> None:
        """With `reasoning_end`, it reads the reasoning. There a model may only be showing the form,
        so a call must be whole, and of an offered tool.
        """
        self._stream, self._schemas = stream, schemas
        self._is_constrained = is_constrained
        self._reasoning_end = reasoning_end
        self._count = 0
        self._pieces: list[tuple[int, str | None, list[str]]] = []

    def new_pieces(self) -> list[DeltaToolCall]:
        pieces, self._pieces = self._pieces, []
        return [DeltaToolCall(index, name, "".join(texts)) for index, name, texts in pieces]

    def read(self, forms: tuple[CallForm, ...]) -> Reading[bool]:
        """If there is no call, whatever it leaves read is text."""
        stream, start = self._stream, self._stream.place
        for form in forms:
            if (yield from stream.skip_mark(form.opening)) and (yield from self._call(form)):
                yield from self._later_calls(form)
                yield from self._closing(form)
                return True
            if not stream.retry_from(start):
                break
        return False

    def _later_calls(self, form: CallForm) -> Reading[None]:
        while form.between is not None and self._stream.may_guess:
            end = self._stream.place
            if not (
                (yield from self._stream.skip_mark(form.between)) and (yield from self._call(form))
            ):
                self._stream.take_back_guess(end)
                return

    def _closing(self, form: CallForm) -> Reading[None]:
        """A model may leave out any part of it, or write a brace too many."""
        while form.syntax == "object" and (yield from self._stream.skip_mark("}")):
            pass
        for part in _CLOSING_PARTS.findall(form.closing):
            yield from self._stream.skip_mark(part, or_end=True)

    def _call(self, form: CallForm) -> Reading[bool]:
        stream = self._stream
        yield from stream.run()
        if form.syntax == "object":
            return (yield from self._object(form))
        if not (name := (yield from stream.run(_NAME))) or not (yield from self._after_name(form)):
            return False
        if form.pairs:
            arguments = yield from self._pairs(form, form.pairs, self._schemas.get(name, {}))
            return (yield from self._add_whole(form, name, arguments))
        yield from stream.run()
        if not (yield from stream.is_at("(" if form.syntax == "python" else "{")):
            return False
        if form.syntax == "json" and self._reasoning_end is None:
            yield from self._add_streamed(form, name)
            return True
        return (yield from self._add_whole(form, name, (yield from self._whole_value(form))))

    def _after_name(self, form: CallForm) -> Reading[bool]:
        """An id, or the name of a format, may come before the tag that opens the arguments."""
        if (yield from self._stream.skip_mark(form.after_name)):
            return True
        tags = [] if form.pairs else TAG.findall(form.after_name)
        return bool(tags) and (yield from self._stream.skip_past(tags[-1], LONGEST_HEADER))

    def _object(self, form: CallForm) -> Reading[bool]:
        stream, start = self._stream, self._stream.place
        keys = (form.arguments_key, "arguments", "parameters")
        if (yield from stream.skip_mark(f'{{"{form.name_key}": "')):
            name = yield from stream.run(_JSON_NAME)
            if form.is_bare and name not in self._schemas:
                return False
            for key in keys if name and self._reasoning_end is None else ():
                if (yield from stream.is_at_mark(f'", "{key}": {{')):
                    yield from stream.skip_mark(f'", "{key}":')
                    yield from stream.run()
                    yield from self._add_streamed(form, name)
                    if (yield from stream.is_at_mark(', "')):  # such as an id
                        yield from self._bracketed(form, lambda _: None, depth=1)
                    else:
                        yield from stream.skip_mark("}")
                    return True
            stream.rewind(start)
        elif not (yield from self._may_be_a_call(form, keys)):
            return False
        call = (yield from self._whole_value(form)) or {}
        given = [call[key] for key in keys if key in call]
        # With a description it is the tool's definition, which small models copy.
        is_other_json = form.is_bare and (not given or "description" in call)
        if not isinstance(called := call.get(form.name_key), str) or is_other_json:
            return False
        arguments = arguments_of(given[0] or None) if given else {}
        return (yield from self._add_whole(form, called, arguments))

    def _may_be_a_call(self, form: CallForm, keys: tuple[str, ...]) -> Reading[bool]:
        """For an object that does not begin with a name. An answer in JSON must go on streaming."""
        if not form.is_bare:
            return (yield from self._stream.is_at("{"))
        # A grammar has not held such a call to its schema.
        for start in () if self._is_constrained else ('type": "function', *keys):
            if (yield from self._stream.is_at_mark(f'{{"{start}"')):
                return True
        return False

    def _whole_value(self, form: CallForm) -> Reading[dict[str, Any] | None]:
        pieces: list[str] = []
        yield from self._bracketed(form, pieces.append)
        text = "".join(pieces)
        if form.syntax == "python":
            return python_arguments(text)
        is_quoted = form.syntax == "quoted"
        value = loose_json_value(text, [(form.quote,) * 2]) if is_quoted else json_value(text)
        return value if isinstance(value, dict) else None

    def _bracketed(self, form: CallForm, emit: Emit, depth: int = 0) -> Reading[None]:
        """Up to the bracket that closes it, whatever its strings hold."""
        stream = self._stream
        brackets, quotes = "{}", ('"', form.quote)
        # JSON's strings have no line breaks, so after one, the closing tag means a stray quote.
        is_json = form.syntax in ("object", "json")
        give_up = [f"\n{tag}" for tag in TAG.findall(form.closing)[:1] if is_json]
        if form.syntax == "python":
            brackets, quotes = "()", ('"', "'")
        # "<" begins the closing tag, after too few brackets.
        while (mark := (yield from stream.until((*brackets, *quotes, "<"), emit))) not in ("", "<"):
            emit((yield from stream.take(len(mark))))
            if mark in quotes:
                ends = (mark, "\\", *give_up) if len(mark) == 1 else (mark,)
                while (end := (yield from stream.until(ends, emit))) == "\\":
                    emit((yield from stream.take(2)))
                if end in give_up:
                    return
                emit((yield from stream.take(len(end))))
            elif not (depth := depth + (1 if mark == brackets[0] else -1)):
                return

    def _pairs(self, form: CallForm, pairs: Pairs, schema: Any) -> Reading[dict[str, Any] | None]:
        stream, arguments = self._stream, {}
        while (yield from stream.skip_mark(pairs.before_key)):
            key = yield from stream.run(_KEY)
            types = declared_types(schema, key)
            if (yield from stream.skip_mark(pairs.before_string)):
                types = types if pairs.before_string == pairs.before_other else ["string"]
            elif (yield from stream.skip_mark(pairs.before_other)):
                types = ["array"]  # anything but a string
            else:
                return None
            if (text := (yield from self._unquoted(form, pairs))) is None:
                return None
            if text.startswith(pairs.wrapping[0]) and text.endswith(pairs.wrapping[1]):
                text = text.removeprefix(pairs.wrapping[0]).removesuffix(pairs.wrapping[1])
            arguments[key] = typed(text, types)
        return arguments if (yield from stream.is_at_mark(_first_part(form.closing))) else None

    def _unquoted(self, form: CallForm, pairs: Pairs) -> Reading[str | None]:
        """A value may hold its closing mark, unless what follows that could follow a value."""
        stream, end, pieces = self._stream, pairs.after_value.strip(), list[str]()
        while mark := (yield from stream.until((end, form.trigger), pieces.append)):
            if form.opening.strip() != form.trigger and (
                yield from stream.is_at_mark(form.opening)
            ):
                return None  # the model gave this call up, and begins another
            yield from stream.skip(mark)
            for follower in (pairs.before_key, _first_part(form.closing)) if mark == end else ():
                if (yield from stream.is_at_mark(follower)):
                    before = pairs.before_string[len(pairs.before_string.rstrip()) :]
                    after = pairs.after_value.partition(end)[0]
                    return "".join(pieces).removeprefix(before).removesuffix(after)
            pieces.append(mark)
        return None

    def _add_streamed(self, form: CallForm, name: str) -> Reading[None]:
        self._begin(name)
        yield from self._bracketed(form, self._extend)

    def _add_whole(
        self, form: CallForm, name: str, arguments: dict[str, Any] | None
    ) -> Reading[bool]:
        is_in_doubt = form.is_bare or self._reasoning_end is not None
        if arguments is None or (is_in_doubt and name not in self._schemas):
            return False
        if self._reasoning_end is not None:
            for follower in (
                _first_part(form.closing),
                form.between,
                form.trigger,
                self._reasoning_end,
            ):
                if follower is not None and (yield from self._stream.is_at_mark(follower, True)):
                    break
            else:
                return False
        self._begin(name)
        self._extend(json.dumps(arguments, ensure_ascii=False))
        return True

    def _begin(self, name: str) -> None:
        self._pieces.append((self._count, name, []))
        self._count += 1

    def _extend(self, text: str) -> None:
        if text and not self._pieces:
            self._pieces.append((self._count - 1, None, []))
        if text:
            self._pieces[-1][2].append(text)


def _first_part(closing: str) -> str:
    return part[0] if (part := _CLOSING_PARTS.search(closing)) else ""
