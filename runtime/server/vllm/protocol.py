"""The request bodies of the pooling and tokenization routes."""
# ruff: noqa: RUF012 - it cannot see that these are pydantic models, which copy their defaults

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, ConfigDict, Discriminator, Field, StrictInt, Tag

from aotpack.runtime.server.openai.protocol import MAX_MESSAGES, Conversation, Message
from aotpack.runtime.server.protocol import Body, EngineRequest, Items, ModelRequest, Prompts

Messages = Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class Parts(Body):
    """One input of text, images and videos."""

    model_config = ConfigDict(extra="forbid")  # so that a message does not pass for it

    content: Annotated[Items[dict[str, Any]], Field(min_length=1)]


Contents = str | Parts | Items[str | Parts]


class PoolingRequest(EngineRequest):
    unsupported = {
        "chat_template": (),
        **dict.fromkeys(("max_tokens_per_query", "max_tokens_per_doc"), (0,)),
        "media_io_kwargs": ({},),
        "truncation_side": ("right",),
    }

    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    # The others are vLLM's older names.
    use_activation: bool = Field(
        True, validation_alias=AliasChoices("use_activation", "normalize", "activation", "softmax")
    )
    add_special_tokens: bool | None = None  # true for a text, and false for messages
    prompt_name: str | None = Field(None, max_length=1024)
    instruction: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] | None = None

    def template_variables(self) -> dict[str, Any]:
        return self.chat_template_kwargs


class InputRequest(PoolingRequest):
    """It has `input` or `messages`."""

    input: Prompts | Contents | Messages | Items[Messages] | None = None
    messages: Messages | Items[Messages] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def template_variables(self) -> dict[str, Any]:
        own = {"add_generation_prompt", "continue_final_message"}
        return self.model_dump(include=own, exclude_none=True) | self.chat_template_kwargs


class VectorRequest(InputRequest):
    unsupported = InputRequest.unsupported | {
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class EmbeddingRequest(VectorRequest):
    normalize: bool = False  # true holds even for a model that does not normalize by itself


class ScoringRequest(PoolingRequest):
    unsupported = PoolingRequest.unsupported | {"messages": ()}


class ScoreRequest(ScoringRequest):
    queries: Contents = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Contents = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items")
    )


class RerankRequest(ScoringRequest):
    query: str | Parts
    documents: Contents
    top_n: int = Field(0, ge=0)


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
