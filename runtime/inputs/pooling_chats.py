"""Makes a conversation of each input to pool that passes through the chat template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from aotpack.runtime.engine.request import Prompt
from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.messages import Message, normalize, text_of
from aotpack.runtime.inputs.named_prompts import Instruction, PromptName, saved_prompt
from aotpack.runtime.inputs.prompts import InputProcessor

# A text, or vLLM's {"content": parts}.
Content = str | Mapping[str, Any]

_FILLERS = ("a", "1")  # no token spans the end of both


class Pair(NamedTuple):
    query: Content
    document: Content


@dataclass(frozen=True)
class ChatOptions:
    """What a request says of all its inputs."""

    variables: Mapping[str, Any] | None = None
    image_options: Mapping[str, Any] | None = None
    add_special_tokens: bool | None = None  # by default, as is usual for each kind of input


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    variables: Mapping[str, Any]
    image_options: Mapping[str, Any] | None
    add_special_tokens: bool
    is_as_given: bool = False  # the caller wrote these messages


def is_content(given: object) -> bool:
    return isinstance(given, str) or (isinstance(given, Mapping) and "content" in given)


def is_conversation(given: object) -> bool:
    first = given[0] if isinstance(given, list | tuple) and given else None
    return isinstance(first, Mapping) and "role" in first and not isinstance(given, Pair)


def as_chat(processor: InputProcessor, given: Any, name: PromptName, options: ChatOptions) -> Any:
    """A `Chat`, or else the plain text, pair or ids that it is."""
    assert processor.pooling
    own, variables = processor.pooling.get("chat"), options.variables or {}
    if is_conversation(given):
        if name:
            field = "instruction" if isinstance(name, Instruction) else "prompt_name"
            raise RequestError(f"messages take no {field}; give them a system message", field)
        # As in vLLM, they get nothing that was not asked for.
        variables, adds = {"add_generation_prompt": False, **variables}, options.add_special_tokens
        return Chat(given, variables, options.image_options, bool(adds), is_as_given=True)
    if not (is_content(given) or isinstance(given, Pair)):
        return given
    turns = given._asdict() if isinstance(given, Pair) else {"user": given}
    messages = [{"role": role, "content": _content(each)} for role, each in turns.items()]
    if not (own and own["wraps_texts"]):
        if not own or not _has_files(processor, messages):
            return _plain(messages, options)
        if isinstance(given, Pair):
            raise RequestError("this model's template takes no pairs, so they must be text")
    if (
        prompt := name.text
        if isinstance(name, Instruction)
        else saved_prompt(processor, name)["text"]
    ):
        messages.insert(0, {"role": "system", "content": prompt})
    defaults = dict(own["variables"])
    if variables.get("continue_final_message"):
        defaults["add_generation_prompt"] = False
    if name in ("query", "document") and processor.pooling["task"] == "embed":
        defaults = {"task": name} | defaults  # as sentence-transformers' encode_query gives it
    adds = own["add_special_tokens"] and options.add_special_tokens is not False
    return Chat(messages, {**defaults, **variables}, options.image_options, adds)


def framed(processor: InputProcessor, chat: Chat, prompt: Prompt) -> Prompt:
    """With the tokenizer's own start and end tokens, if they are wanted."""
    before, after = processor.framing_ids if chat.add_special_tokens else ([], [])
    shift, positions = len(before), prompt.positions
    if positions is not None:
        start = np.zeros((shift, positions.shape[1]), positions.dtype) + np.arange(shift)[:, None]
        positions = np.concatenate([start, positions + shift], dtype=positions.dtype)
    images = tuple(replace(x, start=x.start + shift, end=x.end + shift) for x in prompt.images)
    moved = replace(prompt, token_ids=before + prompt.token_ids, images=images, positions=positions)
    return _ending_with(moved, len(moved.token_ids), after)


def truncated(processor: InputProcessor, chat: Chat, prompt: Prompt, limit: int) -> Prompt:
    """The template's ending stays, since its last token may be the one that is pooled."""
    if len(prompt.token_ids) <= limit:
        return prompt
    backwards = zip(*(_filled_ids(processor, chat, x)[::-1] for x in _FILLERS), strict=False)
    ending = [token for token, _ in takewhile(lambda both: both[0] == both[1], backwards)][::-1]
    least = len(ending) + max((image.end + 1 for image in prompt.images), default=1)
    if limit < min(least, len(prompt.token_ids)):
        kept = "its images and the template's ending" if prompt.images else "the template's ending"
        message = f"truncate_prompt_tokens must leave room for {kept}: {least} tokens"
        raise RequestError(message, "truncate_prompt_tokens")
    return _ending_with(prompt, limit - len(ending), ending)


def _content(given: Content) -> Any:
    if isinstance(given, str):
        return given
    if given.keys() != {"content"}:
        raise RequestError('{"content": [parts]} takes no other key, and messages come in a list')
    return given["content"]


def _has_files(processor: InputProcessor, messages: Sequence[Message]) -> bool:
    return bool(normalize(messages, processor.placeholders)[1])


def _plain(messages: Sequence[Message], options: ChatOptions) -> str | Pair:
    if set(options.variables or ()) - {"add_generation_prompt", "continue_final_message"}:
        message = "chat_template_kwargs is for inputs that pass through a chat template"
        raise RequestError(message, "chat_template_kwargs")
    texts = [message["content"] for message in normalize(messages)[0]]
    return Pair(*texts) if len(texts) > 1 else texts[0]


def _filled_ids(processor: InputProcessor, chat: Chat, filler: str) -> list[int]:
    """Of the same turns, with that in place of all that they hold."""
    messages = [{**x, "content": "" if _is_empty(x) else filler} for x in chat.messages]
    return framed(processor, chat, processor.from_messages(messages, chat.variables)).token_ids


def _is_empty(message: Message) -> bool:
    content = message.get("content") or ()
    return not isinstance(content, str) and all("text" in x and not text_of(x) for x in content)


def _ending_with(prompt: Prompt, kept: int, ending: list[int]) -> Prompt:
    """Its first tokens, and then text."""
    positions = prompt.positions
    if positions is not None:
        steps = np.arange(1, len(ending) + 1)[:, None].repeat(positions.shape[1], axis=1)
        following = positions[:kept].max() + steps
        positions = np.concatenate([positions[:kept], following], dtype=positions.dtype)
    return replace(prompt, token_ids=prompt.token_ids[:kept] + ending, positions=positions)
