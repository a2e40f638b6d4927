"""The request bodies of the pooling and tokenization routes."""
# ruff: noqa: RUF012 - it cannot see that these are pydantic models, which copy their defaults

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Discriminator, Field, StrictInt, Tag

from aotpack.runtime.server.openai.protocol import Conversation
from aotpack.runtime.server.protocol import EngineRequest, Items, ModelRequest, Prompts

Texts = str | Items[str]


class PoolingRequest(EngineRequest):
    unsupported = {
        **dict.fromkeys(("messages", "chat_template", "instruction"), ()),
        **dict.fromkeys(("max_tokens_per_query", "max_tokens_per_doc"), (0,)),
        **dict.fromkeys(("chat_template_kwargs", "mm_processor_kwargs"), ({},)),
        "truncation_side": ("right",),
    }

    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    # The others are vLLM's older names.
    use_activation: bool = Field(
        True, validation_alias=AliasChoices("use_activation", "normalize", "activation", "softmax")
    )
    add_special_tokens: bool = True
    prompt_name: str | None = Field(None, max_length=1024)


class InputRequest(PoolingRequest):
    input: Prompts


class EmbeddingRequest(InputRequest):
    unsupported = InputRequest.unsupported | {
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    encoding_format: Literal["float", "base64"] = "float"
    normalize: bool = False  # true holds even for a model that does not normalize by itself
    dimensions: int | None = None


class ScoreRequest(PoolingRequest):
    queries: Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Texts = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items")
    )


class RerankRequest(PoolingRequest):
    query: str
    documents: Texts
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
