"""The request bodies of /v1/messages and /v1/messages/count_tokens."""
# ruff: noqa: RUF012 - it cannot see that these are pydantic models, which copy their defaults

from typing import Annotated, Any, Literal

from pydantic import Field

from aotpack.runtime.inputs.conversation import MAX_TOOLS
from aotpack.runtime.server.openai.protocol import MAX_MESSAGES, MAX_STOPS, Stop
from aotpack.runtime.server.protocol import Body, Items
from aotpack.runtime.server.translation.protocol import ClientTool, TranslatedRequest

_BY_TYPE = Field(discriminator="type")


class TextBlock(Body):
    type: Literal["text"]
    text: str


class Base64Source(Body):
    type: Literal["base64"]
    media_type: Literal["image/jpeg", "image/png", "image/gif", "image/webp", "application/pdf"]
    data: str


class UrlSource(Body):
    type: Literal["url"]
    url: str


class TextSource(Body):
    type: Literal["text"]
    data: str


class ImageBlock(Body):
    unsupported = {"transformations": ({}, {"oversized_image": "downsize"})}

    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, _BY_TYPE]


class DocumentBlock(Body):
    unsupported = {"citations": ({}, {"enabled": False})}

    type: Literal["document"]
    source: Annotated[Base64Source | UrlSource | TextSource, _BY_TYPE]
    title: str = ""
    context: str = ""


ContentBlock = TextBlock | ImageBlock | DocumentBlock


class ToolResultBlock(Body):
    unsupported = {"status": ("completed", "failed")}

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[ContentBlock, _BY_TYPE]] = ""
    is_error: bool = False
    status: str = "completed"


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""  # only the service that redacted one can read it


AssistantBlock = TextBlock | ThinkingBlock | ToolUseBlock


class UserTurn(Body):
    role: Literal["user"]
    content: str | Items[Annotated[ContentBlock | ToolResultBlock, _BY_TYPE]]


class AssistantTurn(Body):
    role: Literal["assistant"]
    content: str | Items[Annotated[AssistantBlock, _BY_TYPE]]


class SystemTurn(Body):
    role: Literal["system"]
    content: str | Items[TextBlock]


Turn = Annotated[UserTurn | AssistantTurn | SystemTurn, Field(discriminator="role")]


class CustomTool(ClientTool):
    kind = "custom"
    unsupported = {"defer_loading": (False,), "input_examples": ([],)}

    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None


class ToolMode(Body):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class ChosenTool(Body):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    unsupported = {"task_budget": ()}

    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensRequest(TranslatedRequest):
    unsupported = {
        **{name: no for name, no in TranslatedRequest.unsupported.items() if name != "max_tokens"},
        **dict.fromkeys(("compaction", "container", "resumption", "thread"), ()),
        **dict.fromkeys(("fallbacks", "mcp_servers", "stop"), ([],)),
        "context_management": ({}, {"edits": []}),
    }

    messages: Items[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | Items[TextBlock] = ""
    tools: Items[CustomTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[ToolMode | ChosenTool, _BY_TYPE] = ToolMode(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where earlier SDKs put `output_config.format`


class MessagesRequest(CountTokensRequest):
    max_tokens: int = Field(ge=1)
    stop_sequences: Items[Stop] = Field([], max_length=MAX_STOPS)
