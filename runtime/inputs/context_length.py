"""Refuses a prompt that does not fit in the context."""

from aotpack.runtime.errors import RequestError


def too_long(
    reason: str,
    limit: int,
    field: str,
    *,
    name: str = "the prompt",
    advice: str = "",
    index: int | None = None,
) -> RequestError:
    """LiteLLM and other clients recognize this error by its code, or by its second sentence."""
    message = (
        f"{name} is too long: {reason}. This model's maximum context length is {limit} tokens "
        f"(--max-model-len). {advice}"
    )
    return RequestError(message.rstrip(), field, index=index, code="context_length_exceeded")
