"""Notices token ids that another tokenizer made, whose embeddings would mean nothing."""

from collections.abc import Sequence

from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.prompts import InputProcessor
from aotpack.runtime.server.service import Service

_LIKELY_CAUSE = (
    "They probably come from another tokenizer: LangChain's OpenAIEmbeddings sends tiktoken's ids "
    "unless it is given check_embedding_ctx_length=False."
)


def check_whose_ids(service: Service, inputs: Sequence[list[int]]) -> None:
    prompts = service.frontend.prompts
    try:
        for ids in inputs:
            prompts.checked_ids(ids, "input")
    except RequestError as error:
        raise RequestError(f"{error}. {_LIKELY_CAUSE}", "input") from None
    start, end = _frame(prompts)
    if any(
        ids[: len(start)] != start or ids[len(ids) - len(end) :] != end for ids in inputs if ids
    ):
        service.warn_once(
            "Token ids to embed lack the start and end tokens that this model's tokenizer always "
            f"adds. {_LIKELY_CAUSE}"
        )


def _frame(prompts: InputProcessor) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before any text, and after it."""
    (encoding,) = prompts.encodings(["a"], add_special_tokens=True)
    own = [place for place, text in enumerate(encoding.sequence_ids) if text is not None]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else ([], [])
