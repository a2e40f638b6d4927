"""Detects token ids from another tokenizer, whose embeddings would mean nothing."""

import logging
from collections.abc import Sequence
from functools import cache

from aotpack.runtime.engine.request import Prompt
from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.prompts import InputProcessor

_LIKELY_CAUSE = (
    "They probably come from another tokenizer: LangChain's OpenAIEmbeddings sends tiktoken's ids "
    "unless it is given check_embedding_ctx_length=False."
)

_warn_once = cache(logging.getLogger("aotpack").warning)


def checked_prompts(processor: InputProcessor, inputs: Sequence[list[int]]) -> list[Prompt]:
    try:
        prompts = [Prompt(processor.checked_ids(ids, "input")) for ids in inputs]
    except RequestError as error:
        raise RequestError(f"{error}. {_LIKELY_CAUSE}", "input") from None
    start, end = processor.framing_ids
    if any(
        ids[: len(start)] != start or ids[len(ids) - len(end) :] != end for ids in inputs if ids
    ):
        _warn_once(
            "Token ids to embed lack the start and end tokens that this model's tokenizer always "
            f"adds. {_LIKELY_CAUSE}"
        )
    return prompts
