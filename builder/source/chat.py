"""The chat template that transformers would choose, held to transformers' own rendering."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tokenizers import Tokenizer

from aotpack.builder.errors import BuildError
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.json_files import read_json
from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.chat_template import ChatTemplate
from aotpack.runtime.inputs.messages import Message, with_parts

_CONVERSATION = [
    {"role": "user", "content": "Hello!  What is 12 + 3?"},
    {"role": "assistant", "content": "15"},
    {"role": "user", "content": "Merci, très bien.\n谢谢"},
]
_NUMBER = {"type": "integer", "description": "Any number."}
_TOOL = {
    "type": "function",
    "function": {
        "name": "double",
        "description": "Doubles a number.",
        "parameters": {"type": "object", "properties": {"x": _NUMBER}, "required": ["x"]},
    },
}
# Before a template that knows only lists of parts. Adding to a list copies it, hence the batches.
TEXT_AS_PARTS = (
    "{% set all = namespace(turns=[]) %}{% for batch in messages | batch(256) %}"
    "{% set some = namespace(turns=[]) %}{% for turn in batch %}"
    "{% set some.turns = some.turns + [dict(turn, content=[{'type': 'text', 'text': turn.content}])"
    " if turn.content is string else turn] %}{% endfor %}"
    "{% set all.turns = all.turns + some.turns %}{% endfor %}{% set messages = all.turns %}\n"
)
_START_TOKEN = "{{ bos_token }}{# The processor adds it. #}\n"


def read_chat(checkpoint: Checkpoint, tokenizer: Tokenizer) -> dict[str, Any]:
    """The package's chat.json. `tokenizer` is the package's too."""
    source, templates = checkpoint.tokenizer, saved_templates(checkpoint)
    special_tokens = special_tokens_of(source)
    chat: dict[str, Any] = {"templates": dict(templates), "special_tokens": special_tokens}
    if response_template := getattr(source, "response_template", None):
        chat["response_template"] = response_template
    if "default" not in templates:
        return chat
    cases: list[tuple[str, dict[str, Any]]] = [(templates["default"], {})]
    if "tool_use" in templates:
        # transformers turns to this one when there are tools, and the runtime knows only one.
        chat["templates"]["default"] = _by_tools(templates["tool_use"], templates["default"])
        cases.append((templates["tool_use"], {"tools": [_TOOL]}))
    conversation: Sequence[Message] = _CONVERSATION
    try:
        ours = ChatTemplate(chat["templates"]["default"], special_tokens)
        # A package with no tower gives its template plain strings, which a processor's may drop.
        if checkpoint.is_text_half and not ours.shows(_CONVERSATION, _CONVERSATION[0]["content"]):
            chat["templates"]["default"] = TEXT_AS_PARTS + chat["templates"]["default"]
            ours = ChatTemplate(chat["templates"]["default"], special_tokens)
            conversation = list(map(with_parts, _CONVERSATION))
        if start_ids := _start_left_to_processor(checkpoint, ours):
            chat["templates"]["default"] = _START_TOKEN + chat["templates"]["default"]
            ours = ChatTemplate(chat["templates"]["default"], special_tokens)
    except RequestError as error:
        raise BuildError(str(error)) from None
    # Verification starts from token ids, so the way to them is held to transformers here.
    for template, variables in cases:
        try:
            theirs = source.apply_chat_template(
                conversation, chat_template=template, add_generation_prompt=True, **variables
            )
        except Exception:  # the template wants other messages than these
            continue
        text = ours.render(_CONVERSATION, variables)
        if tokenizer.encode(text, add_special_tokens=False).ids != start_ids + theirs["input_ids"]:
            raise BuildError(
                "the chat template or the tokenizer gives other ids than in transformers"
            )
    return chat


def _start_left_to_processor(checkpoint: Checkpoint, template: ChatTemplate) -> list[int]:
    """Unlike a tokenizer alone, a processor adds the start token where the template has not."""
    source = checkpoint.tokenizer
    if not _has_processor(checkpoint) or source.encode("a")[:1] != [source.bos_token_id]:
        return []
    turn = with_parts(_CONVERSATION[0]) if checkpoint.vision else _CONVERSATION[0]
    with suppress(RequestError):  # it wants other messages than this
        if not template.render([turn], {}).startswith(source.bos_token):
            return [source.bos_token_id]
    return []


def _has_processor(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.vision or checkpoint.is_text_half)


def special_tokens_of(tokenizer: Any) -> dict[str, str]:
    return {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}


def saved_templates(checkpoint: Checkpoint) -> dict[str, str]:
    """A vision model goes by its processor's files first, and a text model by its tokenizer's."""
    of_processor = (
        read_json(checkpoint.files.folder / name).get("chat_template")
        for name in ("processor_config.json", "chat_template.json")
    )
    own = checkpoint.tokenizer.chat_template
    found = own if own and not _has_processor(checkpoint) else next(filter(None, of_processor), own)
    templates = found if isinstance(found, dict) else {"default": found} if found else {}
    if not all(isinstance(template, str) for template in templates.values()):
        raise BuildError(f"the chat template must be text, not {found!r}")
    return templates


def _by_tools(with_tools: str, without: str) -> str:
    """Jinja drops a template's last newline, and the white space around a block's tags."""
    first, second = ("\n" + x.removesuffix("\n") + "{{ '' }}" for x in (with_tools, without))
    return "{% if tools is not none %}" + first + "{% else %}" + second + "{% endif %}"
