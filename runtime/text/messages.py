"""Brings messages in OpenAI's forms into the form that chat templates expect."""

from collections.abc import Mapping, Sequence
from typing import Any

from aotpack.runtime.errors import RequestError

Message = Mapping[str, Any]


def normalize(messages: Sequence[Message]) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message", "messages")
    return [_normalize(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _normalize(message: Message, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{where} must be an object with a role", where)
    # Templates test whether a key is there, and clients send null for those that they don't use.
    result = {key: value for key, value in message.items() if value is not None}
    if "content" not in result and message["role"] != "assistant":
        raise RequestError(f"{where} has no content", f"{where}.content")
    result["content"] = _text_of(result.get("content", ""), f"{where}.content")
    return result


def _text_of(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must be a string or a list of parts", where)
    return "\n".join(_text_of_part(part, f"{where}[{i}]") for i, part in enumerate(content))


def _text_of_part(part: Any, where: str) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind != "text":
        raise RequestError(f"{where} has type {kind!r}, and this model takes only text", where)
    if not isinstance(text := part.get("text"), str):
        raise RequestError(f"{where}.text must be a string", f"{where}.text")
    return text
