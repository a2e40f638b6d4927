"""Turns a chat request into its prompt."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from aotpack.runtime.engine.request import Prompt
from aotpack.runtime.errors import RequestError
from aotpack.runtime.host import return_freed_memory
from aotpack.runtime.inputs.conversation import render_conversation
from aotpack.runtime.inputs.messages import text_of
from aotpack.runtime.outputs.call_arguments import arguments_of
from aotpack.runtime.server.json_limits import check_json_size, parse_json
from aotpack.runtime.server.openai.protocol import Conversation, Tool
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
    prompts = service.frontend.prompts
    messages = [message.model_dump(exclude_none=True) for message in request.messages]
    listed = [tool.model_dump(exclude_none=True) for tool in tools]
    characters = text_characters(messages, request.chat_template_kwargs, listed)
    service.text_limits.check_characters(characters, "messages")

    for index, message in enumerate(messages):
        for number, call in enumerate(message.get("tool_calls", ())):
            field = f"messages[{index}].tool_calls[{number}].function.arguments"
            _check_arguments(call["function"]["arguments"], field)
    variables: dict[str, Any] = {}
    if request.reasoning_effort is not None:
        variables = _effort(request.reasoning_effort, prompts.traits.variables)
    if request.add_generation_prompt is not None:
        variables["add_generation_prompt"] = request.add_generation_prompt
    if request.continue_final_message:
        variables["continue_final_message"] = True
    variables |= request.chat_template_kwargs
    text, sources = render_conversation(prompts, messages, listed, variables)
    if must_fit:
        service.text_limits.check_rendered(text)
    return prompts.begin(text, sources, request.mm_processor_kwargs)


def _check_arguments(given: Any, field: str) -> None:
    """JSON inside a string has passed none of the body's limits."""
    if isinstance(given, str):
        check_json_size(given.encode(), field)
        if arguments_of(given) is None:
            parse_json(given.encode(), field)  # which says what is wrong, if it is no JSON at all


def _effort(effort: str, known: frozenset[str]) -> dict[str, Any]:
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
