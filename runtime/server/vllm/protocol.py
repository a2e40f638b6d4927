"""The request bodies of the pooling routes."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import AliasChoices, Field, StrictInt

from aotpack.runtime.server.openai.protocol import Items, ModelRequest

Texts = str | Items[str]


class PoolingRequest(ModelRequest):
    unsupported = ModelRequest.unsupported | {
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
    priority: int = 0
    cache_salt: str = Field("", max_length=1024)


class InputRequest(PoolingRequest):
    input: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]

    @property
    def inputs(self) -> Sequence[Any]:
        given = self.input
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        return [given] if is_one else given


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
