"""Parses an assistant's message: its reasoning, its answer, and the tool calls in either."""

import json
from typing import NamedTuple

from aotpack.runtime.outputs.reasoning_parser import ReasoningParser
from aotpack.runtime.outputs.tool_call_body import arguments_of
from aotpack.runtime.outputs.tool_parser import DeltaToolCall, ToolCallParser


class DeltaMessage(NamedTuple):
    reasoning: str
    content: str
    calls: list[DeltaToolCall]


class MessageParser:
    """A call in the reasoning may be a draft of one in the answer, and must not run twice.

    So once there is such a call, all of the calls wait for the message's end.
    """

    def __init__(
        self, reasoning: ReasoningParser, answer: ToolCallParser | None, allows_several: bool
    ) -> None:
        self.has_called = False
        self._reasoning, self._answer = reasoning, answer
        self._allows_several = allows_several
        self._waiting: list[DeltaToolCall] = []  # one for each of the answer's calls

    def push(self, text: str, final: bool) -> DeltaMessage:
        reasoning, content = self._reasoning.push(text, final)
        content, pieces = self._answer.push(content, final) if self._answer else (content, [])
        if self._reasoning.calls:
            self._hold(pieces)
            pieces = self._all_calls() if final else []
        pieces = [piece for piece in pieces if self._allows_several or not piece.index]
        self.has_called |= bool(pieces)
        return DeltaMessage(reasoning, content, pieces)

    def _hold(self, pieces: list[DeltaToolCall]) -> None:
        for piece in pieces:
            if piece.name is None:
                self._waiting[-1].arguments += piece.arguments
            else:
                self._waiting.append(piece)

    def _all_calls(self) -> list[DeltaToolCall]:
        """Where only one may be made, the answer's call wins."""
        answered = [(piece.name, arguments_of(piece.arguments)) for piece in self._waiting]
        drafts = self._reasoning.calls if self._allows_several or not answered else []
        if not self._reasoning.is_open:  # else they were the answer, and a repeat is meant
            drafts = [call for at, call in enumerate(drafts) if call not in drafts[:at] + answered]
        calls: list[tuple[str | None, str]] = [
            (name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in drafts
        ]
        calls += [(piece.name, piece.arguments) for piece in self._waiting]
        return [DeltaToolCall(index, *call) for index, call in enumerate(calls)]
