"""Parses tool calls from a streamed answer, however its text is split."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from aotpack.runtime.outputs.tags import CALL, END_CALL, split_at_tag
from aotpack.runtime.outputs.tool_call_body import Schemas, leading_call

_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\<]+)"\s*,\s*"arguments"\s*:\s*(?=\{)')


@dataclass
class DeltaToolCall:
    index: int
    name: str | None  # in a call's first piece only
    arguments: str


class ToolCallParser:
    """A call that begins with its name streams its arguments. Any other comes whole at its end.

    What looks like a call and is none goes back into the text, so nothing is lost.
    """

    def __init__(
        self,
        schemas: Schemas,
        *,
        tagged: bool = True,
        only_at_start: bool = False,
    ) -> None:
        """Without tags, the text is nothing but calls. `only_at_start` ignores later tags."""
        self._calls = 0
        self._schemas = schemas
        self._tagged = tagged
        self._only_at_start = only_at_start
        self._follows_call = False
        self._buffer = self._opening = ""
        # Each state takes what it can from the buffer, and says whether another is to go on.
        self._state: Callable[[bool], bool] = self._in_text if tagged else self._in_head
        self._arguments = _ObjectScanner()
        self._text = ""
        self._pieces: list[DeltaToolCall] = []

    def push(self, text: str, final: bool) -> tuple[str, list[DeltaToolCall]]:
        self._buffer += text
        self._text, self._pieces = "", []
        while self._state(final):
            pass
        return self._text, self._pieces

    def _in_text(self, final: bool) -> bool:
        if self._follows_call:
            self._buffer = self._buffer.lstrip()
            self._follows_call = not self._buffer
        if self._only_at_start and not CALL.startswith(self._buffer[: len(CALL)]):
            self._state = self._in_answer
            return True
        text, self._opening, self._buffer = split_at_tag(self._buffer, [CALL], final)
        self._text += text
        if self._opening:
            self._state = self._in_head
        return bool(self._opening)

    def _in_answer(self, final: bool) -> bool:
        self._text += self._take(len(self._buffer))
        return False

    def _in_head(self, final: bool) -> bool:
        if head := _HEAD.match(self._buffer):
            self._take(head.end())
            self._begin(head[1], "")
            self._arguments, self._state = _ObjectScanner(), self._in_arguments
            return True
        if (found := leading_call(self._buffer, self._schemas, final)) is None:
            return False
        call, length = found
        if call:
            self._take(length)
            self._begin(call[0], json.dumps(call[1], ensure_ascii=False))
        else:
            self._text += self._opening
        self._follows_call = bool(call) or not self._tagged
        self._state = self._in_text
        return True

    def _in_arguments(self, final: bool) -> bool:
        length, is_closed = self._arguments.scan(self._buffer)
        if length and self._pieces and self._pieces[-1].index == self._calls - 1:
            self._pieces[-1].arguments += self._take(length)
        elif length:
            self._pieces.append(DeltaToolCall(self._calls - 1, None, self._take(length)))
        if is_closed:
            self._state = self._in_tail
        return is_closed

    def _in_tail(self, final: bool) -> bool:
        closing = END_CALL if self._tagged else "}"
        _, found, rest = split_at_tag(self._buffer, [closing, CALL], final)
        if found.endswith(closing):
            self._buffer, self._follows_call = rest, True
            self._state = self._in_text if self._tagged else self._in_head
            return True
        rest = self._buffer.lstrip("} \n")
        if found or (final and not END_CALL.startswith(rest)):
            self._buffer, self._state = rest, self._in_text  # the model forgot to close the call
            return True
        return False

    def _begin(self, name: str, arguments: str) -> None:
        self._pieces.append(DeltaToolCall(self._calls, name, arguments))
        self._calls += 1

    def _take(self, length: int) -> str:
        taken, self._buffer = self._buffer[:length], self._buffer[length:]
        return taken


class _ObjectScanner:
    """Finds where a JSON object ends, whatever its strings hold."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaped = False

    def scan(self, text: str) -> tuple[int, bool]:
        """How much of `text` is the object's, and whether it ends there."""
        for place, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character == "<":  # the closing tag, after too few braces
                return place, True
            else:
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    return place + 1, True
        return len(text), False
