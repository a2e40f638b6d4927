"""Brings tools, past calls and past reasoning into the shape that one template accepts."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]

_SHORT_ID = 9  # letters and digits


@dataclass(frozen=True)
class TemplateNeeds:
    """What a template would otherwise refuse, or leave out."""

    short_ids: bool = False
    arguments_as_text: bool = False
    no_text_beside_calls: bool = False
    one_call_a_turn: bool = False
    complete_tools: bool = False  # each has a description and parameters
    reasoning_key: str = "reasoning_content"

    def adapt_tool(self, tool: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self.complete_tools:
            return tool
        function = dict(tool["function"])
        function.setdefault("description", "")
        function.setdefault("parameters", {"type": "object", "properties": {}})
        return {**tool, "function": function}

    def order(self, messages: list[Message]) -> list[Message]:
        return _one_call_a_turn(messages) if self.one_call_a_turn else messages

    def adapt(self, message: Message) -> Message:
        result, calls = dict(message), message.get("tool_calls")
        # A template with a key of its own may refuse both reasoning and text beside a call.
        if "reasoning_content" in message and not (calls and message["content"]):
            result.setdefault(self.reasoning_key, message["reasoning_content"])
        if self.short_ids and message["role"] == "tool":
            result["tool_call_id"] = _short(message.get("tool_call_id"))
        if calls:
            result["tool_calls"] = list(map(self._adapt_call, calls))
        if calls and self.no_text_beside_calls:
            result["content"] = None
        return result

    def _adapt_call(self, call: Message) -> Message:
        function = dict(call["function"])
        if self.arguments_as_text:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        short_id = {"id": _short(call.get("id"))} if self.short_ids else {}
        return {**call, "function": function, **short_id}


def _short(given: Any) -> str:
    if len(text := str(given)) == _SHORT_ID and text.isalnum():
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_SHORT_ID]


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call comes just before its result. Results keep their order, as their images must."""
    result: list[Message] = []
    unanswered: dict[Any, Message] = {}
    turn: Message = {}

    def add_call(key: Any) -> None:
        nonlocal turn
        result.append({**turn, "tool_calls": [unanswered.pop(key)]})
        turn = {"role": "assistant", "content": ""}

    for message in messages:
        if message["role"] == "tool" and unanswered:
            wanted = str(message.get("tool_call_id"))
            add_call(wanted if wanted in unanswered else next(iter(unanswered)))
        elif message["role"] != "tool":
            for key in list(unanswered):
                add_call(key)
        if len(calls := message.get("tool_calls", ())) > 1:
            turn = message
            for index, call in enumerate(calls):
                key = str(call.get("id"))
                unanswered[index if key in unanswered else key] = call
        else:
            result.append(message)
    for key in list(unanswered):
        add_call(key)
    return result
