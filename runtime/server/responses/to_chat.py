"""From a request for a response to a chat's."""

from collections.abc import Iterable
from typing import Any

from aotpack.runtime.errors import RequestError
from aotpack.runtime.outputs.call_arguments import arguments_of
from aotpack.runtime.server.json_limits import check_json_size
from aotpack.runtime.server.responses.protocol import (
    AllowedFunctions,
    CallItem,
    CallOutputItem,
    ChosenFunction,
    Content,
    FilePart,
    ImagePart,
    Item,
    MessageItem,
    ReasoningItem,
    ResponsesRequest,
    SchemaFormat,
    TextPart,
    ToolChoice,
)
from aotpack.runtime.server.translation.chat_draft import ChatDraft

_LOGPROBS = "message.output_text.logprobs"


def to_chat(request: ResponsesRequest, items: Iterable[tuple[Item, str]]) -> ChatDraft:
    """The items are the whole conversation, each with its origin."""
    if _LOGPROBS in request.include:
        message = f"include: {_LOGPROBS} is not supported; /v1/chat/completions has logprobs"
        raise RequestError(message, "include", code="unsupported_parameter")
    draft = ChatDraft(request, "input")
    if request.instructions:
        draft.begin_message("system", "instructions")
        draft.add_text(request.instructions, "instructions")
    for item, origin in items:
        _add_item(draft, item, origin)
    for tool in request.tools:
        draft.add_tool(tool.model_dump(exclude={"type"}))
    draft.set("tool_choice", _tool_choice(request.tool_choice), "tool_choice")
    draft.set("parallel_tool_calls", request.parallel_tool_calls, "parallel_tool_calls")
    draft.set("max_tokens", request.max_output_tokens, "max_output_tokens")
    draft.set("reasoning_effort", request.reasoning.effort, "reasoning.effort")
    wanted = request.text.format
    schema = {"schema": wanted.schema_} if isinstance(wanted, SchemaFormat) else None
    draft.set("response_format", {"type": wanted.type, "json_schema": schema}, "text.format")
    return draft


def _add_item(draft: ChatDraft, item: Item, origin: str) -> None:
    """The assistant's reasoning, text and calls are items in a row, and one message of a chat."""
    if isinstance(item, CallOutputItem):
        draft.begin_message("tool", origin, tool_call_id=item.call_id)
        _add_content(draft, item.output, f"{origin}.output")
        return
    if isinstance(item, MessageItem) and item.role != "assistant":
        draft.begin_message(item.role, origin)
    else:
        draft.continue_message("assistant", origin)
    if isinstance(item, MessageItem):
        _add_content(draft, item.content, f"{origin}.content")
    elif isinstance(item, CallItem):
        field = f"{origin}.arguments"
        check_json_size(item.arguments.encode(), field)
        # A model may have written no JSON, and a client cannot mend a stored item.
        arguments = "{}" if arguments_of(item.arguments) is None else item.arguments
        draft.add_call(item.call_id, item.name, arguments, field)
    elif isinstance(item, ReasoningItem):
        for part in item.content or item.summary:
            draft.add_reasoning(part.text)


def _add_content(draft: ChatDraft, content: Content, where: str) -> None:
    if isinstance(content, str):
        draft.add_text(content, where)
        return
    for index, part in enumerate(content):
        origin = f"{where}[{index}]"
        if isinstance(part, ImagePart):
            draft.add_image(part.image_url, origin)
        elif isinstance(part, FilePart):
            draft.add_image(_file_url(part, origin), origin)
        else:
            draft.add_text(part.text if isinstance(part, TextPart) else part.refusal, origin)


def _file_url(part: FilePart, origin: str) -> str:
    if bool(part.file_data) == bool(part.file_url):
        raise RequestError(f"{origin} needs one of file_data and file_url", origin)
    if part.file_url or part.file_data.startswith("data:"):
        return part.file_url or part.file_data
    return f"data:application/pdf;base64,{part.file_data}"


def _tool_choice(choice: ToolChoice) -> Any:
    if isinstance(choice, ChosenFunction):
        return {"function": {"name": choice.name}}
    if isinstance(choice, AllowedFunctions):
        subset = {"mode": choice.mode, "tools": [_tool_choice(each) for each in choice.tools]}
        return {"type": "allowed_tools", "allowed_tools": subset}
    return choice
