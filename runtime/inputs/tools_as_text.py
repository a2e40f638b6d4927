"""Writes tools into the messages, for a template that would leave them out."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from aotpack.runtime.inputs.tool_history import Message
from aotpack.runtime.outputs.message_form import BARE_JSON, CALL_ID, CallForm


def with_tools_listed(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], form: CallForm | None
) -> list[Message]:
    """The list goes in the first message, since not every template takes a system message."""
    lines = [
        "These functions can be called:",
        *(_json(tool["function"]) for tool in tools),
        f"To call one, write {_described((form or BARE_JSON).with_json_arguments)}.",
    ]
    first, *rest = messages
    return [first | {"content": _joined("\n".join(lines) + "\n", first.get("content"))}, *rest]


def with_calls_as_text(messages: list[Message], form: CallForm | None) -> list[Message]:
    """A call becomes the assistant's text, and a run of results becomes one user message."""
    result: list[Message] = []
    follows_result = False
    for message in messages:
        content = message.get("content")
        if message["role"] == "tool" and follows_result:
            result[-1]["content"] = _joined(result[-1]["content"], content)
        elif message["role"] == "tool":
            result.append({"role": "user", "content": _joined("The functions returned:", content)})
        elif calls := message.get("tool_calls"):
            text = _written(calls, form or BARE_JSON)
            result.append({"role": message["role"], "content": _joined(content, text)})
        else:
            result.append(message)
        follows_result = message["role"] == "tool"
    return result


def _described(form: CallForm) -> str:
    name, arguments = "its name", "an object of its arguments"
    if form.syntax == "object":
        call = f'{{"{form.name_key}": {name}, "{form.arguments_key}": {arguments}}}'
    else:
        call = name + form.after_name.replace(CALL_ID, "an id") + arguments
    return form.opening + call + form.closing


def _written(calls: Sequence[Mapping[str, Any]], form: CallForm) -> str:
    """A template that writes no past call has no form, or one with the usual JSON object."""
    objects = [_json(call["function"]) for call in calls]
    return form.opening + (form.between or "\n").join(objects) + form.closing


def _joined(*contents: str | list[Any] | None) -> list[Any]:
    parts: list[Any] = []
    for content in filter(None, contents):
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return parts


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
