"""Turns a chat request into its prompt."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from aotpack.runtime.engine.request import Prompt
from aotpack.runtime.errors import RequestError
from aotpack.runtime.host import return_freed_memory
from aotpack.runtime.inputs.messages import normalize, text_of
from aotpack.runtime.inputs.tools_as_text import with_calls_as_text, with_tools_listed
from aotpack.runtime.outputs.tool_call_body import arguments_of
from aotpack.runtime.server.json_limits import check_json_size, parse_json
from aotpack.runtime.server.openai.protocol import Conversation, Message, Tool
from aotpack.runtime.server.service import Service

if TYPE_CHECKING:
    from aotpack.runtime.inputs.images.media import Media
    from aotpack.runtime.inputs.images.prompts import MediaPrompt


async def chat_prompt(
    service: Service,
    request: Conversation,
    tools: Sequence[Tool],
    held: ExitStack,
    must_fit: bool = True,
) -> Prompt:
    """Its pixels, and their share of the budget, last until `held` is closed."""
    begun = await service.run_in_thread(_begin, service, request, tools, must_fit)
    return begun if isinstance(begun, Prompt) else await _with_images(service, begun, held)


async def _with_images(service: Service, prompt: "MediaPrompt", held: ExitStack) -> Prompt:
    """Each image or frame is a task, so requests take turns and a disconnect stops the rest."""
    memory, files = service.image_memory, prompt.media
    claim = held.enter_context(memory.claim())
    held.callback(prompt.close)
    for source in prompt.sources:
        media = await service.run_in_thread(prompt.read, source, pool="image")
        memory.take(claim, media.file_bytes)
    kept = sum(media.piece_bytes for media in files)
    await memory.wait_for(claim, kept + max(media.working_bytes for media in files))
    for media in files:
        while await service.run_in_thread(_preprocess_more, media, pool="image"):
            pass
    memory.shrink(claim, kept)
    return await service.run_in_thread(prompt.finish)


def _preprocess_more(media: "Media") -> bool:
    has_more = False
    try:
        return (has_more := media.preprocess_more())
    finally:
        if not has_more:
            return_freed_memory()  # the budget is about to count it as free


def _begin(
    service: Service, request: Conversation, tools: Sequence[Tool], must_fit: bool
) -> "Prompt | MediaPrompt":
    traits = service.traits
    messages = [message.model_dump(exclude_none=True) for message in request.messages]
    listed = [tool.model_dump(exclude_none=True) for tool in tools]
    characters = text_characters(messages, request.chat_template_kwargs, listed)
    service.text_limits.check_characters(characters, "messages")

    for index, message in enumerate(request.messages):
        _adapt(messages[index], message, f"messages[{index}]")
    variables = _effort(request.reasoning_effort, traits.variables)
    if request.add_generation_prompt is not None:
        variables["add_generation_prompt"] = request.add_generation_prompt
    if request.continue_final_message:
        variables["continue_final_message"] = True
    variables |= request.chat_template_kwargs
    if not traits.replays_calls:
        messages = with_calls_as_text(messages)
    if listed and traits.lists_tools:
        variables["tools"] = listed
    elif listed:
        messages = with_tools_listed(messages, listed)

    prompts = service.frontend.prompts
    messages, sources = normalize(messages, prompts.placeholders)
    text = prompts.render(messages, variables)
    if must_fit:
        service.text_limits.check_rendered(text)
    return prompts.begin(text, sources, request.mm_processor_kwargs)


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
        function["arguments"] = _arguments(function["arguments"], field)


def _arguments(given: Any, field: str) -> dict[str, Any]:
    if isinstance(given, str):
        check_json_size(given.encode(), field)
    if (arguments := arguments_of(given)) is not None:
        return arguments
    if isinstance(given, str):
        parse_json(given.encode(), field)  # which says what is wrong, if it is no JSON at all
    raise RequestError(f"{field} must hold a JSON object", field)


def _effort(effort: str | None, known: frozenset[str]) -> dict[str, Any]:
    if effort is None:
        return {}
    if effort != "none" and not known & {"reasoning_effort", "enable_thinking"}:
        message = "reasoning_effort is not supported: this model's template has no such setting"
        raise RequestError(message, "reasoning_effort")
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


def text_characters(
    messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], tools: Sequence[Any] = ()
) -> int:
    return _characters([*map(_without_images, messages), list(tools), dict(variables)])


def _without_images(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """They have limits of their own, and never become text."""
    if not isinstance(parts := message.get("content"), list):
        return message
    return {**message, "content": [text_of(part) for part in parts]}


def _characters(value: Any) -> int:
    """About how much text a template could make of a value."""
    if isinstance(value, dict):
        return sum(len(key) + _characters(item) for key, item in value.items())
    if isinstance(value, list):
        return sum(map(_characters, value), len(value))
    return len(str(value))
