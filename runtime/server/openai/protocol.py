"""The request bodies of chat and completions."""
# ruff: noqa: RUF012 - it cannot see that these are pydantic models, which copy their defaults

from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import ConfigDict, Discriminator, Field, StrictInt, Tag, create_model

from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.conversation import MAX_TOOLS, TOOL_NAME_PATTERN
from aotpack.runtime.inputs.messages import text_of
from aotpack.runtime.params.sampling import SamplingParams
from aotpack.runtime.server.protocol import Body, EngineRequest, Items, Prompts

MAX_N = 128
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_BAD_WORDS = 1024
MAX_MESSAGES = 32_768

Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


# pydantic only parses these, with the types and defaults of `SamplingParams`, which validates them.
_SHARED: dict[str, Any] = {
    each.name: (each.type, each.default)
    for each in fields(SamplingParams)
    if each.name not in ("logprobs", "prompt_logprobs", "structured_outputs")
}
if TYPE_CHECKING:
    _SamplingFields = EngineRequest
else:
    _SamplingFields = create_model("SamplingFields", __base__=EngineRequest, **_SHARED)


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Body):
    unsupported = {"structural_tag": (), "disable_additional_properties": (False,)}

    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False


class GenerationRequest(_SamplingFields):
    unsupported = {
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
        **dict.fromkeys(("structural_tag", "thinking_token_budget", "repetition_detection"), ()),
        **dict.fromkeys(("kv_transfer_params", "vllm_xargs", "lora_path"), ({},)),
        **dict.fromkeys(("logits_processors", "logprob_token_ids"), ([],)),
        "best_of": (1,),
        "length_penalty": (1,),
        "use_beam_search": (False,),
        "spaces_between_special_tokens": (True,),
    }

    # The server's own limits. `n` is checked here, since it reserves room in the queue.
    n: int = Field(1, ge=1, le=MAX_N)
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] = {}
    stop: Stop | Annotated[Items[Stop], Field(max_length=MAX_STOPS)] = []
    stop_token_ids: Items[StrictInt] = Field([], max_length=MAX_STOPS)
    allowed_token_ids: Items[StrictInt] | None = None
    bad_words: Items[Stop] = Field([], max_length=MAX_BAD_WORDS)

    prompt_logprobs: Alternatives | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def to_sampling_params(self, **more: Any) -> SamplingParams:
        given = {name: getattr(self, name) for name in _SHARED}
        given["max_tokens"] = self.max_completion_tokens or given["max_tokens"]
        given["stop"] = self.stop or ()  # clients send "" for none
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        return SamplingParams(**{**given, "prompt_logprobs": self.prompt_logprobs, **more})


class CompletionRequest(GenerationRequest):
    unsupported = GenerationRequest.unsupported | {"suffix": ("",), "prompt_embeds": ()}

    prompt: Prompts
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] | list[Any] = ""


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    model_config = ConfigDict(extra="allow")  # a template may read keys of its own

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[dict[str, Any]] | None = None
    tool_calls: Items[ToolCall] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class FunctionName(Body):
    name: str = Field(pattern=TOOL_NAME_PATTERN)


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class ToolSubset(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool] = Field(max_length=MAX_TOOLS)


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


def _kind_of_choice(given: Any) -> str:
    if not isinstance(given, dict):
        return "word"
    return "subset" if given.get("type") == "allowed_tools" else "named"


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("word")]
    | Annotated[NamedTool, Tag("named")]
    | Annotated[AllowedTools, Tag("subset")],
    Discriminator(_kind_of_choice),
]


class Conversation(Body):
    """The fields that decide a chat's prompt."""

    unsupported = {
        "add_special_tokens": (False,),
        **dict.fromkeys(("documents", "functions"), ([],)),
        "chat_template": (),
        "media_io_kwargs": ({},),
    }

    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    add_generation_prompt: bool | None = None  # true, unless the final message is continued
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] | None = None

    @property
    def continued_text(self) -> str:
        """What the model is to go on from, in its own turn."""
        continues = self.chat_template_kwargs.get("continue_final_message")
        if not (continues or self.continue_final_message):
            return ""
        content = self.messages[-1].content or ""
        return content if isinstance(content, str) else "".join(map(text_of, content))


class ChatRequest(GenerationRequest, Conversation):
    unsupported = {
        **GenerationRequest.unsupported,
        **Conversation.unsupported,
        **dict.fromkeys(("audio", "prediction", "web_search_options"), ()),
        "echo": (False,),
        "function_call": ("none",),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }

    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
