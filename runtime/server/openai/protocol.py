"""The request bodies. Ranges that the Python API shares are checked by `SamplingParams`."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, StrictInt, Tag, model_validator

from aotpack.runtime.inputs.messages import text_of
from aotpack.runtime.server.errors import HttpError

MAX_N = 128
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_TOOLS = 128
MAX_MESSAGES = 32_768

T = TypeVar("T")
# One complaint is enough, and a million are slow to make.
Items = Annotated[list[T], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class Body(BaseModel):
    """Null means the default, and a field that neither OpenAI nor vLLM knows is passed over."""

    # Fields of theirs that aotpack lacks, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        for name, harmless in cls.unsupported.items():
            if name in given and given[name] not in harmless:
                hint = "; use structured_outputs" if name.startswith("guided_") else ""
                raise HttpError(
                    400, f"{name} is not supported{hint}", name, "unsupported_parameter"
                )
        return given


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


class ModelRequest(Body):
    model: str | None = None


class GenerationRequest(ModelRequest):
    unsupported = {
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
        **dict.fromkeys(("allowed_token_ids", "prompt_logprobs", "truncate_prompt_tokens"), ()),
        **dict.fromkeys(("structural_tag", "thinking_token_budget", "repetition_detection"), ()),
        **dict.fromkeys(("kv_transfer_params", "vllm_xargs", "lora_path"), ({},)),
        **dict.fromkeys(("bad_words", "logits_processors", "logprob_token_ids"), ([],)),
        "best_of": (1,),
        "length_penalty": (1,),
        "use_beam_search": (False,),
        "spaces_between_special_tokens": (True,),
    }

    n: int = Field(1, ge=1, le=MAX_N)
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] = {}
    seed: int | None = None
    stop: Stop | Annotated[Items[Stop], Field(max_length=MAX_STOPS)] = []
    stop_token_ids: Items[StrictInt] = Field([], max_length=MAX_STOPS)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: int = 0
    cache_salt: str = Field("", max_length=1024)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class CompletionRequest(GenerationRequest):
    unsupported = GenerationRequest.unsupported | {"suffix": ("",), "prompt_embeds": ()}

    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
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
    name: str = Field(pattern=r"^[a-zA-Z0-9_.:/-]{1,128}$")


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
        **dict.fromkeys(("echo", "store"), (False,)),
        "function_call": ("none",),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }

    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True


class TokenizeText(ModelRequest):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ModelRequest, Conversation):
    return_token_strs: bool = False


def _kind_to_tokenize(given: Any) -> str:
    if not isinstance(given, dict):
        return "chat" if isinstance(given, TokenizeChat) else "text"
    return "chat" if given.get("messages") or given.get("prompt") is None else "text"


# Told apart first, since a field that one form lacks may be the other's default.
TokenizeRequest = Annotated[
    Annotated[TokenizeText, Tag("text")] | Annotated[TokenizeChat, Tag("chat")],
    Discriminator(_kind_to_tokenize),
]


class DetokenizeRequest(ModelRequest):
    tokens: Items[StrictInt]
