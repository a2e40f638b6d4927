"""Grammars that make a model call a tool, with arguments that fit the tool's schema."""

import json
from collections.abc import Mapping
from typing import Any

from aotpack.runtime.engine.grammars.sources import Source, literal
from aotpack.runtime.inputs.template_traits import TemplateTraits
from aotpack.runtime.outputs.tags import CALL, END_CALL
from aotpack.runtime.outputs.tool_call_body import Schemas

_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}


def only_calls(schemas: Schemas, traits: TemplateTraits, several: bool) -> list[Source]:
    return _with_calls("start: calls", schemas, traits, several)


def calls_or_answer(
    schemas: Schemas, traits: TemplateTraits, several: bool, answer: Source
) -> list[Source]:
    return [*_with_calls(f"start: calls | @{answer.name}", schemas, traits, several), answer]


def text_then_calls(schemas: Schemas, traits: TemplateTraits, several: bool) -> list[Source]:
    """Leaves the choice to the model, and enforces the schemas once it opens a call."""
    if CALL in traits.tag_ids:  # which no text matches
        start = "start: TEXT? calls?"
    else:
        start = f"start: TEXT? | opened rest more\nopened[lazy]: TEXT? {literal(CALL)}"
    return _with_calls(f"{start}\nTEXT: /(?s:.+)/", schemas, traits, several)


def _with_calls(
    start: str, schemas: Schemas, traits: TemplateTraits, several: bool
) -> list[Source]:
    def tag(text: str) -> str:
        return f"<[{traits.tag_ids[text]}]>" if text in traits.tag_ids else literal(text)

    heads = [literal(f'{{"name": {json.dumps(name)}, "arguments": ') for name in schemas]
    functions = " | ".join(f'{head} @arguments_{index} "}}"' for index, head in enumerate(heads))
    rules = [
        start,
        "calls: call more",
        r'more: ("\n" call)*' if several else 'more: ""',
        f"call: {tag(CALL)} rest" if traits.tags_calls else "call: function",
        rf'rest: "\n" function "\n" {tag(END_CALL)}',
        f"function: {functions}",
    ]
    arguments = [
        Source(f"arguments_{index}", "json", json.dumps(_closed(schema), ensure_ascii=False))
        for index, schema in enumerate(schemas.values())
    ]
    return [Source("calls", "lark", "\n".join(rules)), *arguments]


def _closed(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A function takes the parameters that it lists and no others, unless it says that it does."""
    is_listed = not schema or ("properties" in schema and not _COMBINERS & schema.keys())
    return {**({"additionalProperties": False} if is_listed else {}), **schema, "type": "object"}
