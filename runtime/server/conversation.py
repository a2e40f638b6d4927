"""Turns a chat request into its prompt."""

from collections.abc import Sequence
from typing import Any

from aotpack.runtime.chat.plain_tools import with_calls_as_text, with_tools_listed
from aotpack.runtime.engine.request import Prompt
from aotpack.runtime.errors import RequestError
from aotpack.runtime.server.guards import parse_json
from aotpack.runtime.server.protocol import Conversation, Message, Tool
from aotpack.runtime.server.service import Service


def chat_prompt(service: Service, request: Conversation, tools: Sequence[Tool]) -> Prompt:
    """It may block on an image, so keep it off the event loop."""
    dialect = service.dialect
    messages = [message.model_dump(exclude_none=True) for message in request.messages]
    listed = [tool.model_dump(exclude_none=True) for tool in tools]
    shown = [*map(_without_images, messages), listed, request.chat_template_kwargs]
    service.check_text_length(_characters(shown), "messages")

    for index, message in enumerate(request.messages):
        _adapt(messages[index], message, f"messages[{index}]")
    variables = _effort(request.reasoning_effort, dialect.variables)
    variables["add_generation_prompt"] = request.add_generation_prompt
    variables |= request.chat_template_kwargs
    if not dialect.replays_calls:
        messages = with_calls_as_text(messages)
    if listed and dialect.lists_tools:
        variables["tools"] = listed
    elif listed:
        messages = with_tools_listed(messages, listed)
    return service.frontend.prompts.from_messages(messages, variables, request.mm_processor_kwargs)


def _adapt(result: dict[str, Any], message: Message, where: str) -> None:
    """From OpenAI's form to the one that templates read."""
    if message.role == "developer":
        result["role"] = "system"
    if message.reasoning is not None:
        result["reasoning_content"] = message.reasoning
    if not message.tool_calls:
        result.pop("tool_calls", None)
    for index, call in enumerate(result.get("tool_calls", ())):
        function, field = call["function"], f"{where}.tool_calls[{index}].function.arguments"
        if isinstance(text := function["arguments"], str):
            function["arguments"] = parse_json(text.encode(), field) if text.strip() else {}
        if not isinstance(function["arguments"], dict):
            raise RequestError(f"{field} must hold a JSON object", field)


def _effort(effort: str | None, known: frozenset[str]) -> dict[str, Any]:
    if effort is None:
        return {}
    if effort != "none" and not known & {"reasoning_effort", "enable_thinking"}:
        message = "reasoning_effort is not supported: this model's template has no such setting"
        raise RequestError(message, "reasoning_effort")
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


def _without_images(message: dict[str, Any]) -> dict[str, Any]:
    """They have limits of their own, and never become text."""
    if not isinstance(parts := message.get("content"), list):
        return message
    return message | {"content": [part.get("text", "") for part in parts]}


def _characters(value: Any) -> int:
    """About how much text a template could make of a value."""
    if isinstance(value, dict):
        return sum(len(key) + _characters(item) for key, item in value.items())
    if isinstance(value, list):
        return sum(map(_characters, value), len(value))
    return len(str(value))
