"""Renders a conversation that may hold tools, calls and their results."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.messages import MediaSource, normalize
from aotpack.runtime.inputs.prompts import InputProcessor
from aotpack.runtime.inputs.tool_history import Message
from aotpack.runtime.inputs.tools_as_text import with_calls_as_text, with_tools_listed
from aotpack.runtime.outputs.call_arguments import arguments_of

Tool = Mapping[str, Any]

MAX_TOOLS = 128
TOOL_NAME_PATTERN = r"^[a-zA-Z0-9_.:/-]{1,128}$"


def render_conversation(
    prompts: InputProcessor,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Tool],
    variables: Mapping[str, Any],
) -> tuple[str, list[MediaSource]]:
    """The text, and the files that it has placeholders for."""
    turns, sources = normalize(messages, prompts.placeholders)
    turns = [_as_templates_read(turn, f"messages[{index}]") for index, turn in enumerate(turns)]
    history = {key for turn in turns for key in (*turn, turn["role"])}
    if not tools and not history & {"tool", "tool_calls", "reasoning_content"}:
        return prompts.render(turns, variables), sources
    traits = prompts.traits
    needs, form = traits.needs, traits.form.calls
    turns = needs.order(turns) if traits.replays_calls else with_calls_as_text(turns, form)
    if tools and traits.lists_tools:
        variables = {**variables, "tools": list(map(needs.adapt_tool, tools))}
    elif tools:
        turns = with_tools_listed(turns, tools, form)
    turns = [needs.adapt(_with_content_for(prompts, turn)) for turn in turns]
    return prompts.render(turns, variables), sources


def checked_tools(tools: Any) -> list[Tool]:
    """Tools in OpenAI's form, from a caller that no schema has checked."""
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise RequestError(f"tools must be a list of at most {MAX_TOOLS} tools", "tools")
    checked: list[Tool] = []
    for index, tool in enumerate(tools):
        where = f"tools[{index}]"
        function = _function_of(tool, where)
        if not re.fullmatch(TOOL_NAME_PATTERN, function["name"]):
            message = f"{where}.function.name must be 1 to 128 letters, digits or any of _.:/-"
            raise RequestError(message, f"{where}.function.name")
        given = {key: value for key, value in function.items() if value is not None}
        for key, kind in (("description", str), ("parameters", dict), ("strict", bool)):
            if key in given and not isinstance(given[key], kind):
                field = f"{where}.function.{key}"
                raise RequestError(f"{field} must be a {kind.__name__}", field)
        _check_is_json(given, where)
        checked.append({"type": "function", "function": given})
    return checked


def _as_templates_read(message: Message, where: str) -> Message:
    """From OpenAI's form."""
    result = dict(message)
    if message["role"] == "developer":  # many templates would write a name that no model has seen
        result["role"] = "system"
    if "reasoning" in message:
        result["reasoning_content"] = message["reasoning"]
    if not (calls := result.pop("tool_calls", None)):
        return result
    if not isinstance(calls, list | tuple):
        raise RequestError(f"{where}.tool_calls must be a list", f"{where}.tool_calls")
    result["tool_calls"] = []
    for index, call in enumerate(calls):
        function = _function_of(call, f"{where}.tool_calls[{index}]")
        field = f"{where}.tool_calls[{index}].function.arguments"
        if (arguments := arguments_of(function.get("arguments"))) is None:
            raise RequestError(f"{field} must hold a JSON object", field)
        _check_is_json(arguments, field)
        parsed = {"name": function["name"], "arguments": arguments}
        result["tool_calls"].append({**call, "type": "function", "function": parsed})
    return result


def _function_of(given: Any, where: str) -> Mapping[str, Any]:
    is_one = isinstance(given, Mapping) and given.get("type", "function") == "function"
    function = given.get("function") if is_one else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        wanted = '{"type": "function", "function": {"name": ...}}'
        raise RequestError(f"{where} must be like {wanted}", where)
    return function


def _check_is_json(value: Any, field: str) -> None:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{field} must hold only JSON values: {error}", field) from None


def _with_content_for(prompts: InputProcessor, turn: Message) -> Message:
    """Only a vision model's template knows parts."""
    if prompts.placeholders or isinstance(parts := turn["content"], str):
        return turn
    return turn | {"content": "\n".join(part["text"] for part in parts)}
