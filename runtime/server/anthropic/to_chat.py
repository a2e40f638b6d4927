"""From Anthropic's request to a chat's."""

from collections.abc import Sequence

from aotpack.runtime.errors import RequestError
from aotpack.runtime.server.anthropic.protocol import (
    AssistantBlock,
    Base64Source,
    ChosenTool,
    ContentBlock,
    CountTokensRequest,
    DocumentBlock,
    TextBlock,
    TextSource,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from aotpack.runtime.server.translation.chat_draft import ChatDraft

Block = ContentBlock | AssistantBlock | ToolResultBlock

_TOOL_MODES = {"auto": "auto", "any": "required", "none": "none"}


def to_chat(request: CountTokensRequest, model_reasons: bool) -> ChatDraft:
    draft = ChatDraft(request, "messages")
    if request.system:
        _add_content(draft, "system", request.system, "system")
    for index, turn in enumerate(request.messages):
        _add_content(draft, turn.role, turn.content, f"messages[{index}].content")
    last = draft.messages[-1]
    if last["role"] == "assistant" and "tool_calls" not in last:
        content = request.messages[-1].content
        texts = [content] if isinstance(content, str) else [getattr(x, "text", "") for x in content]
        if "".join(texts).endswith(" "):  # a word's token holds the space before it
            raise RequestError("the assistant's last message cannot end with a space", "messages")
        draft.set("continue_final_message", True, "messages")
    _add_tools(draft, request)
    _add_thinking(draft, request, model_reasons)
    if wanted := request.output_config.format or request.output_format:
        origin = "output_config.format" if request.output_config.format else "output_format"
        schema = {"schema": wanted.schema_}
        draft.set("response_format", {"type": "json_schema", "json_schema": schema}, origin)
    return draft


def _add_content(draft: ChatDraft, role: str, content: str | Sequence[Block], where: str) -> None:
    """Turns of one role in a row are one turn, and a tool's result is a turn of its own."""
    if isinstance(content, str) or not content:
        draft.continue_message(role, where)
        if isinstance(content, str) and content:
            draft.add_text(content, where)
        return
    for index, block in enumerate(content):
        origin = f"{where}[{index}]"
        if isinstance(block, ToolResultBlock):
            draft.begin_message("tool", origin, tool_call_id=block.tool_use_id)
            if block.is_error or block.status == "failed":  # no template has a mark for this
                draft.add_text("Error:", origin)
            _add_content(draft, "tool", block.content, f"{origin}.content")
        else:
            draft.continue_message(role, where)
            _add_block(draft, block, origin)


def _add_block(draft: ChatDraft, block: ContentBlock | AssistantBlock, origin: str) -> None:
    if isinstance(block, TextBlock):
        draft.add_text(block.text, origin)
    elif isinstance(block, ThinkingBlock):
        draft.add_reasoning(block.thinking)
    elif isinstance(block, ToolUseBlock):
        draft.add_call(block.id, block.name, block.input, f"{origin}.input")
    else:
        if isinstance(block, DocumentBlock):
            for text in filter(None, (block.title, block.context)):
                draft.add_text(text, origin)
        if isinstance(source := block.source, TextSource):
            draft.add_text(source.data, origin)
        elif isinstance(source, Base64Source):
            draft.add_image(f"data:{source.media_type};base64,{source.data}", origin)
        else:
            draft.add_image(source.url, origin)


def _add_tools(draft: ChatDraft, request: CountTokensRequest) -> None:
    for tool in request.tools:
        described = {"name": tool.name, "description": tool.description, "strict": tool.strict}
        draft.add_tool(described | {"parameters": tool.input_schema})
    if isinstance(choice := request.tool_choice, ChosenTool):
        draft.set("tool_choice", {"function": {"name": choice.name}}, "tool_choice")
    else:
        draft.set("tool_choice", _TOOL_MODES[choice.type], "tool_choice")
    draft.set("parallel_tool_calls", not choice.disable_parallel_tool_use, "tool_choice")


def _add_thinking(draft: ChatDraft, request: CountTokensRequest, model_reasons: bool) -> None:
    """It is off unless it is asked for, since clients read the first block as the answer."""
    thinking, effort = request.thinking, request.output_config.effort
    if thinking and thinking.type == "enabled" and not model_reasons:
        raise RequestError("thinking cannot be enabled: this model does not reason", "thinking")
    is_on = thinking.type != "disabled" if thinking else effort is not None
    variables = draft.fields.setdefault("chat_template_kwargs", {})
    variables.setdefault("enable_thinking", is_on)
    is_shown = is_on and thinking is not None and thinking.display != "omitted"
    draft.set("include_reasoning", is_shown, "thinking")
    draft.set("reasoning_effort", effort, "output_config.effort")
