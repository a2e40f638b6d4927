"""The fields that a translated request hands to the chat path as they are."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import create_model, model_validator
from pydantic_core import PydanticCustomError

from aotpack.runtime.server.openai.protocol import ChatRequest, GenerationRequest
from aotpack.runtime.server.protocol import Body, EngineRequest

# A dialect has its own word for each of these, or no place in its reply for what it asks.
_CHAT_ONLY: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "prompt_logprobs"), ()),
    **dict.fromkeys(("response_format", "reasoning_effort"), ()),
    **dict.fromkeys(("logprobs", "return_token_ids", "return_tokens_as_token_ids"), (False,)),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
    "n": (1,),
}
CARRIED = [
    name
    for name in (*GenerationRequest.model_fields, "chat_template_kwargs", "mm_processor_kwargs")
    if name not in (*_CHAT_ONLY, "stream_options")
]
if TYPE_CHECKING:
    _CarriedFields = GenerationRequest
else:
    _FIELDS = ChatRequest.model_fields
    _CarriedFields = create_model(
        "CarriedFields",
        __base__=EngineRequest,
        **{name: (_FIELDS[name].annotation, _FIELDS[name]) for name in CARRIED},
    )


class TranslatedRequest(_CarriedFields):
    unsupported = GenerationRequest.unsupported | _CHAT_ONLY | {"chat_template": ()}


class ClientTool(Body):
    """A tool that the client describes and runs. Any other kind is refused by its name."""

    kind: ClassVar[str]

    @model_validator(mode="before")
    @classmethod
    def _refuse_hosted(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") not in (None, cls.kind):
            raise PydanticCustomError(
                "hosted_tool",
                "a tool of type {given} is not supported: this server hosts no tools, and takes "
                "only those of type '{kind}'",
                {"kind": cls.kind, "given": repr(given["type"])},
            )
        return given


def type_or(default: str) -> Callable[[Any], str]:
    """Tells a union's members apart, where one of them may leave its type out."""

    def type_of(given: Any) -> str:
        stated = given.get("type") if isinstance(given, dict) else getattr(given, "type", None)
        return str(stated or default)

    return type_of
