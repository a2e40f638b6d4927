"""A grammar as a request gave it, before anything has parsed it."""

import json
from typing import Literal, NamedTuple

from aotpack.runtime.params.structured_outputs import StructuredOutputsParams

# Bounded, since a weak model may otherwise write whitespace for ever.
_WHITESPACE = r"[ \t\n\r]{1,40}"


class Source(NamedTuple):
    """Of several, the first is the whole grammar, and it refers to another as `@name`."""

    name: str
    kind: Literal["json", "regex", "grammar", "lark"]
    text: str
    whitespace: str | None = None  # for JSON. None means one space after each comma and colon.


class GrammarSpec(NamedTuple):
    sources: list[Source]
    field: str  # of the request, for errors


def grammar_spec(params: StructuredOutputsParams, field: str = "structured_outputs") -> GrammarSpec:
    return GrammarSpec([_source(params)], field)


def _source(params: StructuredOutputsParams) -> Source:
    if params.regex is not None:
        return Source("answer", "regex", params.regex)
    if params.grammar is not None:
        return Source("answer", "grammar", params.grammar)
    if params.choice is not None:
        # One terminal, since a rule may have only so many alternatives.
        choices = " | ".join(map(literal, params.choice))
        return Source("answer", "lark", f"start: CHOICE\nCHOICE: {choices}")
    schema = '{"type": "object"}' if params.json_object else str(params.json)
    whitespace = None if params.disable_any_whitespace else params.whitespace_pattern or _WHITESPACE
    return Source("answer", "json", schema, whitespace)


def literal(text: str) -> str:
    """Lark for exactly this text."""
    return json.dumps(text, ensure_ascii=False)
