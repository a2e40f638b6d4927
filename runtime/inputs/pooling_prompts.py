"""Tokenizes the texts and pairs of a pooling request, many at a time."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from tokenizers import Encoding

from aotpack.runtime.engine.request import Prompt
from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.context_length import too_long
from aotpack.runtime.inputs.named_prompts import PromptName, named_prompt
from aotpack.runtime.inputs.pooling_chats import Chat, ChatOptions, Pair, as_chat, framed, truncated
from aotpack.runtime.inputs.prompts import InputProcessor
from aotpack.runtime.params.sampling import is_within

# Encodings take far more memory than their ids: some hundreds of bytes for each character.
_TEXTS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 128_000

# From an input's index to what an error calls it, and the field that it came in.
Naming = Callable[[int], tuple[str, str]]


def numbered(index: int) -> tuple[str, str]:
    return f"input {index}", "prompt"


def with_chats(
    processor: InputProcessor,
    inputs: Sequence[Any],
    options: ChatOptions,
    naming: Naming = numbered,
    prompt_names: Sequence[PromptName] = (),
) -> list[Any]:
    """With a `Chat` in place of each input that passes through the chat template."""
    if options.image_options and not processor.takes_images:
        raise RequestError("this model takes no images", "mm_processor_kwargs")
    assert processor.pooling
    keeps_texts = "chat" not in processor.pooling and not options.variables
    results: list[Any] = []
    for index, each in enumerate(inputs):
        if keeps_texts and isinstance(each, str):  # at once, since there may be very many
            results.append(each)
            continue
        with blaming(index, naming, as_given=False):
            name = prompt_names[index] if prompt_names else None
            results.append(as_chat(processor, each, name, options))
    return results


@contextmanager
def blaming(index: int, naming: Naming, as_given: bool) -> Iterator[None]:
    """Names the input at fault, and not the messages that were made of it."""
    try:
        yield
    except RequestError as error:
        is_of_messages = (error.field or "messages").startswith("messages")
        if not is_of_messages and error.field != "truncate_prompt_tokens":
            raise
        name, field = naming(index)
        message = str(error) if as_given else re.sub(r"messages\[\d\]\.", "", str(error))
        keeps_field = not is_of_messages or field == "messages"
        raise RequestError(
            f"{name}: {message}",
            error.field if keeps_field else field,
            index=index,
            code=error.code,
        ) from None


def chat_pooling_prompt(
    processor: InputProcessor,
    chat: Chat,
    prompt: Prompt,
    max_model_len: int,
    truncate_to: int | None,
    index: int,
    naming: Naming,
) -> Prompt:
    """`prompt` is that of the chat's messages."""
    prompt = framed(processor, chat, prompt)
    if limit := _truncation_limit(truncate_to, max_model_len):
        with blaming(index, naming, chat.is_as_given):
            prompt = truncated(processor, chat, prompt, limit)
    _check_length(prompt, max_model_len, index, naming)
    return prompt


def pooling_prompts(
    processor: InputProcessor,
    inputs: Sequence[Any],
    max_model_len: int,
    truncate_to: int | None = None,
    add_special_tokens: bool = True,
    naming: Naming = numbered,
    prompt_names: Sequence[PromptName] = (),
) -> Iterator[Prompt]:
    """Each input is a text, a `Pair` of texts, a `Chat`, token ids, or a checked `Prompt`.

    `prompt_names` has one for each input. Without it, each text gets the default prompt.
    """
    limit = _truncation_limit(truncate_to, max_model_len)
    asked = prompt_names or [None] * len(inputs)
    names = ["" if isinstance(x, Chat) else name for x, name in zip(inputs, asked, strict=True)]
    prefixes = [named_prompt(processor, name, add_special_tokens) for name in names]
    prefixed = (_after(prefix["text"], each) for prefix, each in zip(prefixes, inputs, strict=True))
    for first, some in _batches(prefixed):
        texts: list[Any] = [each for each in some if isinstance(each, str | Pair)]
        encodings = iter(processor.encodings(texts, add_special_tokens=add_special_tokens))
        for index, each in enumerate(some, first):
            if isinstance(each, Chat):
                with blaming(index, naming, each.is_as_given):
                    prompt = processor.from_messages(
                        each.messages, each.variables, each.image_options
                    )
                prompt = chat_pooling_prompt(
                    processor, each, prompt, max_model_len, limit, index, naming
                )
            elif isinstance(each, str | Pair):
                ids, types = _truncated(next(encodings), limit)
                if max(ids, default=0) >= processor.vocab_size:
                    processor.checked_ids(ids, "prompt")
                prompt = Prompt(ids, token_types=types, pooled_from=prefixes[index]["pooled_from"])
            else:
                is_checked = isinstance(each, Prompt)
                ids = each.token_ids if is_checked else processor.checked_ids(each, "prompt")
                if names[index]:
                    message = f"{naming(index)[0]} is token ids, and only text takes a prompt"
                    raise RequestError(message, "prompt_name", index=index)
                prompt = Prompt(ids[:limit])
            _check_length(prompt, max_model_len, index, naming)
            yield prompt


def _after(prefix: str, given: Any) -> Any:
    if isinstance(given, Pair):
        return Pair(f"{prefix}{given.query}", given.document)
    return prefix + given if isinstance(given, str) else given


def _batches(inputs: Iterable[Any]) -> Iterator[tuple[int, list[Any]]]:
    """Each with the index of its first input."""
    first, characters, batch = 0, 0, []
    for each in inputs:
        batch.append(each)
        texts = each if isinstance(each, Pair) else [each]
        characters += sum(len(text) for text in texts if isinstance(text, str))
        if characters >= _CHARACTERS_AT_ONCE or len(batch) == _TEXTS_AT_ONCE:
            yield first, batch
            first, characters, batch = first + len(batch), 0, []
    if batch:
        yield first, batch


def _truncation_limit(asked: int | None, max_model_len: int) -> int | None:
    if asked is None:
        return None
    if not is_within(asked, Integral, -1, max_model_len) or asked == 0:
        raise RequestError(
            f"truncate_prompt_tokens must be from 1 to {max_model_len}, or -1 for {max_model_len}, "
            f"not {asked!r}",
            "truncate_prompt_tokens",
        )
    return max_model_len if asked == -1 else int(asked)


def _truncated(encoding: Encoding, limit: int | None) -> tuple[list[int], list[int]]:
    """Ids and type ids, as transformers' `longest_first` cuts them. Special tokens stay."""
    ids, types = encoding.ids, encoding.type_ids
    if limit is None or len(ids) <= limit:
        return ids, types
    places: dict[int | None, list[int]] = {None: [], 0: [], 1: []}
    for place, text in enumerate(encoding.sequence_ids):
        places[text].append(place)
    special = places.pop(None)
    if (room := limit - len(special)) < 0:
        message = f"truncate_prompt_tokens must leave room for {len(special)} special tokens"
        raise RequestError(message, "truncate_prompt_tokens")
    shorter, longer = sorted(places.values(), key=len)
    shorter = shorter[: room // 2]
    kept = sorted(special + shorter + longer[: room - len(shorter)])
    return [ids[place] for place in kept], [types[place] for place in kept]


def _check_length(prompt: Prompt, limit: int, index: int, naming: Naming) -> None:
    name, field = naming(index)
    if not (length := len(prompt.token_ids)):
        raise RequestError(f"{name} is empty", field, index=index)
    if length <= prompt.pooled_from:
        raise RequestError(
            f"{name} has nothing to pool: with its prompt it has {length} tokens, and this model "
            f"leaves out the first {prompt.pooled_from} (include_prompt)",
            field,
            index=index,
        )
    if length > limit:
        reason, advice = f"it has {length} tokens", "truncate_prompt_tokens would cut it."
        raise too_long(reason, limit, field, name=name, advice=advice, index=index)
