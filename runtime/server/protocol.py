"""What the request bodies of every dialect share."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, Field, StrictInt, model_validator

from aotpack.runtime.engine.request import Prompt
from aotpack.runtime.server.errors import HttpError

T = TypeVar("T")
# One error is enough, and a million are slow to make.
Items = Annotated[list[T], Field(fail_fast=True)]
Prompts = str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]


def as_batch(given: Prompts) -> list[Any]:
    is_one = isinstance(given, str) or not given or isinstance(given[0], int)
    return [given] if is_one else list(given)


class Body(BaseModel):
    """Null means the default, and a field that neither OpenAI nor vLLM knows is passed over."""

    # Fields of theirs that aotpack lacks, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, given: Any) -> Any:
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


class ModelRequest(Body):
    model: str | None = None


class EngineRequest(ModelRequest):
    priority: int = 0
    cache_salt: str = Field("", max_length=1024)

    def with_scheduling(self, prompt: Prompt) -> Prompt:
        return replace(prompt, priority=self.priority, cache_salt=self.cache_salt)
