"""Reads a chat's answer as a row of parts, which is how the translated dialects send it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.handler import Json, encode_json
from aotpack.runtime.server.openai.generation import ReplyWriter
from aotpack.runtime.server.translation.chat_draft import ChatDraft

PartKind = Literal["reasoning", "text", "call"]


@dataclass
class Part:
    kind: PartKind
    index: int
    call_id: str = ""
    name: str = ""  # of the function that it calls
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """A call's is its arguments."""
        return "".join(self.pieces)


class PartWriter(ReplyWriter, ABC):
    """A whole answer is read as a stream of one chunk, so the two cannot disagree."""

    def __init__(self, draft: ChatDraft) -> None:
        self.parts: list[Part] = []
        self.usage: Json = {}
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self._draft = draft
        self._last_call: Part

    @abstractmethod
    def reply(self) -> Json:
        """All of it, once the answer has ended."""

    @abstractmethod
    def part_began(self, part: Part) -> list[Json]: ...

    @abstractmethod
    def part_grew(self, part: Part, text: str) -> list[Json]: ...

    @abstractmethod
    def part_ended(self, part: Part) -> list[Json]: ...

    @abstractmethod
    def failed(self, error: HttpError) -> list[Json]: ...

    def whole(self, completion: Json) -> Json:
        self._read(completion, "message")
        return self.reply()

    def chunk(self, chunk: Json) -> str:
        return self.encode(self._read(chunk, "delta"))

    def failure(self, error: HttpError) -> str:
        return self.encode(self.failed(self._draft.reworded(error)))

    def encode(self, events: list[Json]) -> str:
        return "".join(f"event: {each['type']}\ndata: {encode_json(each)}\n\n" for each in events)

    def _read(self, chunk: Json, key: str) -> list[Json]:
        self.usage, events = chunk["usage"], []
        for choice in chunk["choices"]:
            events += self._add_message(choice[key])
            if choice["finish_reason"]:
                if not self.parts:  # clients take the first part without looking
                    events += self._begin("text")
                self.finish_reason = choice["finish_reason"]
                self.stop_reason = choice["stop_reason"]
                events += self.part_ended(self.parts[-1])
        return events

    def _add_message(self, message: Json) -> list[Json]:
        calls, events = list(message.get("tool_calls", ())), []
        # The rest of an open call was written before any text that comes with it.
        while calls and "id" not in calls[0]:
            events += self._add_call(calls.pop(0))
        events += self._add_text("reasoning", message.get("reasoning"))
        events += self._add_text("text", message.get("content"))
        for call in calls:
            events += self._add_call(call)
        return events

    def _add_text(self, kind: PartKind, text: str | None) -> list[Json]:
        if not text:
            return []
        events = [] if self.parts and self.parts[-1].kind == kind else self._begin(kind)
        return events + self._grow(self.parts[-1], text)

    def _add_call(self, call: Json) -> list[Json]:
        events = []
        if "id" in call:
            events = self._begin("call", call["id"], call["function"]["name"])
            self._last_call = self.parts[-1]
        return events + self._grow(self._last_call, call["function"]["arguments"])

    def _begin(self, kind: PartKind, call_id: str = "", name: str = "") -> list[Json]:
        events = self.part_ended(self.parts[-1]) if self.parts else []
        self.parts.append(Part(kind, len(self.parts), call_id, name))
        return events + self.part_began(self.parts[-1])

    def _grow(self, part: Part, text: str) -> list[Json]:
        part.pieces.append(text)
        return self.part_grew(part, text) if text else []
