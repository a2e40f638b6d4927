"""Parses an assistant's message by its form: its reasoning, its answer, and the calls in either."""

import json
import re
from typing import NamedTuple, Protocol

from aotpack.runtime.outputs.call_arguments import Schemas, arguments_of
from aotpack.runtime.outputs.call_reader import LONGEST_HEADER, CallReader, DeltaToolCall
from aotpack.runtime.outputs.message_form import BARE_JSON, TAG, MessageForm, ReasoningState
from aotpack.runtime.outputs.text_stream import Emit, Reading, TextStream

_LINE_BREAKS = re.compile(r"\n*")  # those after a mark belong to it


class DeltaMessage(NamedTuple):
    reasoning: str
    content: str
    calls: list[DeltaToolCall]


class Parser(Protocol):
    def push(self, text: str, final: bool) -> DeltaMessage:
        """What the text adds to the message."""


class MessageParser:
    """What looks like a call and is none goes back into the text, so nothing is lost.

    A call in the reasoning may be a draft of one in the answer, and must not run twice. So once
    there is such a call, all of the calls wait for the message's end.
    """

    def __init__(
        self,
        form: MessageForm,
        state: ReasoningState,
        schemas: Schemas,
        *,
        allows_several: bool = True,
        is_constrained: bool = False,
        only_at_start: bool = False,
    ) -> None:
        """With no `schemas`, a call is text. So is one inside an answer, with `only_at_start`."""
        self._form, self._calls = form, form.calls or BARE_JSON
        self._variants = self._calls.variants if schemas else ()
        self._allows_several, self._only_at_start = allows_several, only_at_start
        self._is_constrained = is_constrained
        self._stream = stream = TextStream()
        self._answered = CallReader(stream, schemas, is_constrained=is_constrained)
        closing = form.reasoning.closing if form.reasoning else ""
        self._drafted = CallReader(stream, schemas, reasoning_end=closing)
        self._drafts: list[DeltaToolCall] = []
        self._waiting: list[DeltaToolCall] = []
        self._thoughts: list[str] = []
        self._content: list[str] = []
        self._is_reasoning = self._has_content = False
        self._gap = ""  # which keeps apart the texts on either side of a call
        self._reading = self._message(state)

    def push(self, text: str, final: bool) -> DeltaMessage:
        self._stream.feed(text, final)
        next(self._reading, None)
        pieces = self._answered.new_pieces()
        self._drafts += self._drafted.new_pieces()
        if self._drafts:
            self._waiting += pieces
            pieces = self._all_calls() if final else []
        pieces = [piece for piece in pieces if self._allows_several or not piece.index]
        delta = DeltaMessage("".join(self._thoughts), "".join(self._content), pieces)
        self._thoughts.clear()
        self._content.clear()
        return delta

    def _message(self, state: ReasoningState) -> Reading[None]:
        """Reasoning counts only at the very start, so an answer may mention its marks."""
        if (marks := self._form.reasoning) and state == "possible":
            yield from self._stream.run()
            if (yield from self._stream.skip(marks.opening)):
                state = "open"
            else:
                self._stream.rewind(0)
        if marks and state == "open":
            yield from self._reasoning(marks.closing)
        yield from self._answer()

    def _reasoning(self, closing: str) -> Reading[None]:
        stream, thoughts, opening = self._stream, self._thoughts, self._opening_in_reasoning()
        self._is_reasoning = True
        yield from stream.run(_LINE_BREAKS)
        tags = (closing, opening) if opening else (closing,)
        while (tag := (yield from stream.until(tags, thoughts.append, trims=True))) != closing:
            if not tag:
                return
            yield from self._calls_or_text(self._drafted, tag, thoughts.append)
        yield from stream.skip_mark(closing)
        self._is_reasoning = False
        yield from stream.run(_LINE_BREAKS)

    def _opening_in_reasoning(self) -> str:
        """A grammar constrains a call in the reasoning only if it opens as the grammar's do."""
        if not self._variants or not TAG.fullmatch(trigger := self._calls.trigger):
            return ""
        opening = self._calls.with_json_arguments.opening
        return opening[: len(trigger) + 1] if self._is_constrained else trigger

    def _answer(self) -> Reading[None]:
        stream, form = self._stream, self._form
        triggers = tuple(variant.trigger for variant in self._variants)
        marks = (form.answer_opening, form.answer_closing)
        if form.header:
            marks = (form.header[0], form.reasoning.closing if form.reasoning else "")
        own = tuple(filter(None, marks))
        while True:
            if (
                self._only_at_start
                and triggers
                and not (yield from self._is_at_any(triggers + own))
            ):
                triggers = ()
            if not (tag := (yield from stream.until(triggers + own, self._write, trims=True))):
                return
            if tag in own:
                yield from stream.skip_mark(tag)
                if form.header and tag == form.header[0]:
                    yield from self._channel(*form.header)
            elif (yield from self._calls_or_text(self._answered, tag, self._write)):
                blanks = yield from stream.run()
                self._gap = (blanks or " ") if self._has_content else ""
            elif self._only_at_start:
                triggers = ()

    def _write(self, text: str) -> None:
        self._content += self._gap, text
        self._gap, self._has_content = "", True

    def _channel(self, first: str, last: str) -> Reading[None]:
        """A call's recipient may stand after the channel's name, as well as before it."""
        stream, start, marks = self._stream, self._stream.place, self._form.reasoning
        if not (yield from stream.skip_past(last, LONGEST_HEADER)):
            header = yield from stream.take(LONGEST_HEADER)
            if len(header) == LONGEST_HEADER:  # else the message was cut short in it
                stream.rewind(start)
            return
        header = stream.since(start)
        if marks and first + header == marks.opening:
            yield from self._reasoning(marks.closing)
        elif self._variants and self._calls.trigger in header:
            stream.rewind(start + header.index(self._calls.trigger))

    def _calls_or_text(self, reader: CallReader, tag: str, emit: Emit) -> Reading[bool]:
        stream, start = self._stream, self._stream.place
        blanks = yield from stream.run()
        if (yield from reader.read(self._variants)):
            return True
        if stream.place == start + len(blanks):
            yield from stream.skip(tag.rstrip())
        emit(stream.since(start))
        return False

    def _is_at_any(self, tags: tuple[str, ...]) -> Reading[bool]:
        for tag in tags:
            if (yield from self._stream.is_at_mark(tag)):
                return True
        return False

    def _all_calls(self) -> list[DeltaToolCall]:
        """Where only one may be made, the answer's call wins."""
        answered = whole_calls(self._waiting)
        drafts = whole_calls(self._drafts) if self._allows_several or not answered else []
        if not self._is_reasoning:  # else they were the answer, and a repeat is meant
            repeated = set(map(_identity, answered))
            distinct = {_identity(call): call for call in drafts}
            drafts = [call for identity, call in distinct.items() if identity not in repeated]
        return [DeltaToolCall(index, *call) for index, call in enumerate(drafts + answered)]


def whole_calls(pieces: list[DeltaToolCall]) -> list[tuple[str, str]]:
    """Each call's name, and the JSON of its arguments."""
    calls: list[tuple[str, list[str]]] = []
    for piece in pieces:
        if piece.name is not None:
            calls.append((piece.name, []))
        calls[-1][1].append(piece.arguments)
    return [(name, "".join(texts)) for name, texts in calls]


def _identity(call: tuple[str, str]) -> str:
    return json.dumps([call[0], arguments_of(call[1])], sort_keys=True)
