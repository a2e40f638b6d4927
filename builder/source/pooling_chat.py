"""The chat template that an embedder's or a reranker's inputs pass through."""

from typing import Any

from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.source.chat import TEXT_AS_PARTS, saved_templates, special_tokens_of
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.text_half import has_tower
from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.chat_template import ChatTemplate
from aotpack.runtime.inputs.messages import Message
from aotpack.runtime.package.manifest import PoolingChat

_QUERY, _DOCUMENT = "the first text", "the second text"
# Before a template that knows only pairs. The runtime asks it with one turn how it writes images.
_LONE_TURN_AS_PAIR = (
    "{% if messages[-1].role == 'user' %}{% set messages = messages[:-1] + "
    "[{'role': 'query', 'content': ''}, dict(messages[-1], role='document')] %}{% endif %}\n"
)


def source_template(checkpoint: Checkpoint) -> str:
    """The one that sentence-transformers would choose."""
    assert checkpoint.pooling
    form, templates = checkpoint.pooling.chat, saved_templates(checkpoint)
    if named := form and form.template:
        own = checkpoint.tokenizer.chat_template
        found = (templates | (own if isinstance(own, dict) else {})).get(named)
        if not found and "{" not in named:  # otherwise it is a template itself
            raise BuildError(f"the checkpoint has no additional_chat_templates/{named}.jinja")
        return str(found or named)
    if "default" in templates:
        return templates["default"]
    if not checkpoint.vision:
        raise BuildError("its texts pass through a chat template, and it has none")
    token = checkpoint.tokenizer.convert_ids_to_tokens(checkpoint.config.image_token_id)
    image = checkpoint.vision.marks(checkpoint.tokenizer).get("placeholder", token)
    return (
        "{% for turn in messages %}{% for part in turn.content %}{% if part.type == 'image' %}"
        + image
        + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endfor %}"
    )


def read_pooling_chat(checkpoint: Checkpoint) -> tuple[dict[str, Any], PoolingChat]:
    """The package's chat.json, and what its manifest says of that."""
    pooling, special_tokens = checkpoint.pooling, special_tokens_of(checkpoint.tokenizer)
    assert pooling
    form, source = pooling.chat, source_template(checkpoint)
    variables = {"add_generation_prompt": False, **(form.variables if form else {})}
    turn: list[Message] = [{"role": "user", "content": _DOCUMENT}]
    pair: list[Message] = [
        {"role": "query", "content": _QUERY},
        {"role": "document", "content": _DOCUMENT},
    ]
    reads_pairs = bool(form) and pooling.task == "classify"
    if takes_parts(checkpoint):
        source = TEXT_AS_PARTS + source
    try:
        if reads_pairs and not ChatTemplate(source, special_tokens).shows(turn, _DOCUMENT):
            source = _LONE_TURN_AS_PAIR + source
        text = ChatTemplate(source, special_tokens).render(pair if reads_pairs else turn, variables)
    except RequestError as error:
        raise BuildError(str(error)) from None
    if _DOCUMENT not in text or (reads_pairs and _QUERY not in text):
        roles = "a query and a document" if reads_pairs else "a user's turn"
        raise UnsupportedModelError(f"its chat template does not write {roles}")
    # A processor adds them, unless the template has begun to. A tokenizer alone never does.
    has_start = "bos_token" in special_tokens and text.startswith(special_tokens["bos_token"])
    spec = PoolingChat(
        wraps_texts=bool(form),
        variables=variables,
        add_special_tokens=has_tower(checkpoint.config) and not has_start,
    )
    return {"templates": {"default": source}, "special_tokens": special_tokens}, spec


def takes_parts(checkpoint: Checkpoint) -> bool:
    """Whether a text reaches the template as a list of parts, and not as a string."""
    assert checkpoint.pooling
    form = checkpoint.pooling.chat
    if form and form.takes_parts is not None:
        return form.takes_parts
    return has_tower(checkpoint.config)
