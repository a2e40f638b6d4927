"""Adds examples, the served names and the sampling ranges to the OpenAPI document."""

import math
from typing import Any, Literal

from pydantic import BaseModel

from aotpack.runtime.params.sampling import RANGES
from aotpack.runtime.server.models import Models

_CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
_EXAMPLES = {
    "/v1/chat/completions": _CHAT | {"max_tokens": 16},
    "/v1/completions": {"prompt": "Once upon a time"},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 16},
    "/v1/messages": _CHAT | {"max_tokens": 16},
    "/v1/messages/count_tokens": _CHAT,
    "/v1/embeddings": {"input": ["Hello", "Goodbye"]},
    "/classify": {"input": "What a day"},
    "/pooling": {"input": "What a day"},
    "/score": {"queries": "Is ice cold?", "documents": ["Ice is cold."]},
    "/v1/rerank": {"query": "Is ice cold?", "documents": ["Fire is hot.", "Ice is cold."]},
    "/tokenize": _CHAT,
    "/detokenize": {"tokens": [40, 41]},
}


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Failure(BaseModel):
    error: Error


class AnthropicError(BaseModel):
    type: str
    message: str


class AnthropicFailure(BaseModel):
    type: Literal["error"]
    error: AnthropicError


def refusal(shape: type[BaseModel]) -> dict[int | str, dict[str, Any]]:
    return {"4XX": {"model": shape, "description": "The request is refused"}}


def add_limits(document: dict[str, Any], models: Models) -> None:
    for path, example in _EXAMPLES.items():
        forms = document["paths"][path]["post"]["requestBody"]["content"]
        forms["application/json"]["example"] = example
    for schema in document["components"]["schemas"].values():
        for name, field in schema["properties"].items():
            first_form = field.get("anyOf", [field])[0]
            if name == "model":
                first_form["enum"] = models.names
            elif name in RANGES and first_form["type"] != "boolean":
                low, high, _ = RANGES[name]
                for key, bound in (("minimum", low), ("maximum", high)):
                    if math.isfinite(bound):
                        first_form.setdefault(key, bound)
