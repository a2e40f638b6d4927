"""The request body of /v1/responses."""
# ruff: noqa: RUF012 - it cannot see that these are pydantic models, which copy their defaults

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from aotpack.runtime.inputs.conversation import MAX_TOOLS
from aotpack.runtime.server.openai.protocol import MAX_MESSAGES
from aotpack.runtime.server.protocol import Body, Items
from aotpack.runtime.server.translation.protocol import ClientTool, TranslatedRequest, type_or

MAX_METADATA = 16

Label = Annotated[str, Field(max_length=512)]


class TextPart(Body):
    type: Literal["input_text", "output_text"]
    text: str


class RefusalPart(Body):
    type: Literal["refusal"]
    refusal: str


class ImagePart(Body):
    unsupported = {"file_id": ()}

    type: Literal["input_image"]
    image_url: str


class FilePart(Body):
    unsupported = {"file_id": ()}

    type: Literal["input_file"]
    file_data: str = ""
    file_url: str = ""


ContentPart = Annotated[TextPart | RefusalPart | ImagePart | FilePart, Field(discriminator="type")]
Content = str | Items[ContentPart]


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningText(Body):
    text: str


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Items[ReasoningText] = []
    summary: Items[ReasoningText] = []


class CallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(Body):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: Content


class ItemReference(Body):
    type: Literal["item_reference"] = "item_reference"
    id: str


def _type_of_item(given: Any) -> str:
    is_bare_id = isinstance(given, dict) and "id" in given and "role" not in given
    return type_or("item_reference" if is_bare_id else "message")(given)


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[ItemReference, Tag("item_reference")],
    Discriminator(_type_of_item),
]


class ChosenFunction(ClientTool):
    kind = "function"

    type: Literal["function"] = "function"
    name: str


class FunctionTool(ChosenFunction):
    unsupported = {"defer_loading": (False,)}

    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class AllowedFunctions(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ChosenFunction] = Field(max_length=MAX_TOOLS)


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("mode")]
    | Annotated[ChosenFunction, Tag("function")]
    | Annotated[AllowedFunctions, Tag("allowed_tools")],
    Discriminator(type_or("mode")),
]


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    name: str = "response"
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    unsupported = {"verbosity": ("medium",)}

    format: PlainFormat | SchemaFormat = Field(
        default=PlainFormat(type="text"), discriminator="type"
    )


class ReasoningOptions(Body):
    unsupported = {"context": ("auto",), "mode": ("standard",), "experimental": ({},)}

    effort: str | None = None


class CacheOptions(Body):
    unsupported = {"prewarm": (False,)}


class ResponsesRequest(TranslatedRequest):
    unsupported = {
        **TranslatedRequest.unsupported,
        **dict.fromkeys(("conversation", "moderation", "prompt"), ()),
        "background": (False,),
        "context_management": ([],),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    input: str | Annotated[Items[Item], Field(max_length=MAX_MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Items[FunctionTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Items[str] = []
    metadata: dict[Label, Label] = Field({}, max_length=MAX_METADATA, fail_fast=True)
    prompt_cache_options: CacheOptions = CacheOptions()
