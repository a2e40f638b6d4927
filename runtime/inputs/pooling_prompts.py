"""Tokenizes the texts and pairs of a pooling request, many at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from tokenizers import Encoding

from aotpack.runtime.engine.request import Prompt
from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.context_length import too_long
from aotpack.runtime.inputs.named_prompts import named_prompt
from aotpack.runtime.inputs.prompts import InputProcessor
from aotpack.runtime.params.sampling import is_within

# Encodings take far more memory than their ids: some hundreds of bytes for each character.
_TEXTS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 128_000

# From an input's index to what an error calls it, and the field that it came in.
Naming = Callable[[int], tuple[str, str]]


class Pair(NamedTuple):
    query: str
    document: str


def numbered(index: int) -> tuple[str, str]:
    return f"input {index}", "prompt"


def pooling_prompts(
    processor: InputProcessor,
    inputs: Sequence[Any],
    max_model_len: int,
    truncate_to: int | None = None,
    add_special_tokens: bool = True,
    naming: Naming = numbered,
    prompt_names: Sequence[str | None] = (),
) -> Iterator[Prompt]:
    """Each input is a text, a `Pair`, token ids, or a `Prompt` of ids that were checked.

    `prompt_names` has one for each input. Without it, each text gets the default prompt.
    """
    limit = _truncation_limit(truncate_to, max_model_len)
    names = prompt_names or [None] * len(inputs)
    prefixes = [named_prompt(processor, name, add_special_tokens) for name in names]
    prefixed = (_after(prefix["text"], each) for prefix, each in zip(prefixes, inputs, strict=True))
    for first, some in _batches(prefixed):
        texts = [each for each in some if isinstance(each, str | Pair)]
        encodings = iter(processor.encodings(texts, add_special_tokens=add_special_tokens))
        for index, each in enumerate(some, first):
            if isinstance(each, str | Pair):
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
        return Pair(prefix + given.query, given.document)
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
