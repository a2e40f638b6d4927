"""Grammars that make a model call a tool in its own form, with arguments that fit the schema."""

import json
import re
from collections.abc import Mapping
from typing import Any

from aotpack.runtime.engine.grammars.sources import Source, literal
from aotpack.runtime.inputs.template_traits import TemplateTraits
from aotpack.runtime.outputs.call_arguments import Schemas
from aotpack.runtime.outputs.message_form import BARE_JSON, CALL_ID, TAG

_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}
_TEXT = "TEXT: /(?s:.+)/"
_ID = "/[a-zA-Z0-9]{9}/"


class MessageGrammar:
    def __init__(
        self, traits: TemplateTraits, schemas: Schemas, several: bool, continues: bool
    ) -> None:
        """A message that the model `continues` has its answer open already."""
        self._form, self._ids = traits.form, traits.mark_ids
        self._calls = (self._form.calls or BARE_JSON).with_json_arguments
        self._schemas, self._several, self._continues = schemas, several, continues
        marks = self._form.reasoning
        closer = TAG.match(marks.closing) if marks and self._form.header else None
        # The engine can skip only the reasoning that one token opens, and a channel's takes more.
        self.holds_reasoning = bool(closer and closer[0] in self._ids and not continues)

    def only_calls(self) -> list[Source]:
        return self._sources("calls")

    def calls_or_answer(self, answer: Source) -> list[Source]:
        if not self._schemas and not self._answer_opening:
            return [answer]
        alternatives = ["calls"] * bool(self._schemas) + [f"{self._answer_opening} @{answer.name}"]
        return [*self._sources(" | ".join(alternatives)), answer]

    def text_then_calls(self) -> list[Source]:
        """Leaves the choice to the model, and enforces the schemas once it opens a call."""
        calls = self._calls
        if self._form.header:
            return self._sources(f"{self._answer_opening} TEXT? | calls")
        if calls.trigger in self._ids:  # which no text matches
            return self._sources(f"{self._answer_opening} TEXT? calls? | calls")
        if not calls.is_bare:
            opened = f"opened[lazy]: TEXT? {literal(calls.trigger)}"
            return self._sources("TEXT? | opened rest", opened)
        rules, alternatives = [], ["TEXT?"]
        for index, name in enumerate(self._schemas):  # only a tool's name shows that it is a call
            head = r"\s*".join((r"\{", f'"{calls.name_key}"', ":", f'"{_escaped(name)}"'))
            rules.append(f"named_{index}[lazy]: TEXT? /{head}/")
            alternatives.append(f"named_{index} {self._object_arguments(index)} more")
        return self._sources(" | ".join(alternatives), *rules)

    @property
    def _answer_opening(self) -> str:
        return "" if self._continues else self._text(self._form.answer_opening)

    def _sources(self, message: str, *more: str) -> list[Source]:
        rules = [f"start: {message}", *more, _TEXT]
        if self.holds_reasoning and (marks := self._form.reasoning):
            thought = f"{self._text(marks.opening)} TEXT? {self._text(marks.closing)}"
            rules[0] = f"start: ({thought})? ({message})"
        arguments = [
            Source(f"arguments_{index}", "json", json.dumps(_closed(schema), ensure_ascii=False))
            for index, schema in enumerate(self._schemas.values())
        ]
        rules += self._call_rules() if self._schemas else []
        return [Source("message", "lark", "\n".join(rules)), *arguments]

    def _call_rules(self) -> list[str]:
        calls, text = self._calls, self._text
        opening = text(calls.opening)
        rest = text(calls.opening.partition(calls.trigger)[2])
        functions = self._functions(calls.after_name)
        repeats = self._several and calls.between is not None
        again = f"({text(calls.between or '')} function)*" if repeats else ""
        starts = [f"{opening} function"]
        if (header := self._form.header) and (named := _channel(calls.after_name, header[0])):
            # A model may name the channel before the recipient, though its template never does.
            after_name = calls.after_name.removeprefix(named)
            starts.append(f"{text(named)} {opening} ({self._functions(after_name)})")
        return [
            f"calls: ({' | '.join(starts)}) more",
            f"rest: {rest} function more",
            f"more: {f'{again} {text(calls.closing)}'.strip() or literal('')}",
            f"function: {functions}",
        ]

    def _functions(self, after_name: str) -> str:
        calls, alternatives = self._calls, []
        for index, name in enumerate(self._schemas):
            if calls.syntax == "object":
                head = literal(f'{{"{calls.name_key}": {json.dumps(name)}')
                alternatives.append(f"{head} {self._object_arguments(index)}")
            else:
                alternatives.append(f"{self._text(name + after_name)} @arguments_{index}")
        return " | ".join(alternatives)

    def _object_arguments(self, index: int) -> str:
        key = literal(f', "{self._calls.arguments_key}": ')
        return f'{key} @arguments_{index} "}}"'

    def _text(self, text: str) -> str:
        """Lark for a text, in which each added token stands as itself."""
        tokens = sorted(self._ids, key=len, reverse=True)
        pattern = "|".join([*map(re.escape, tokens), CALL_ID, TAG.pattern])
        known = {CALL_ID: _ID} | {token: f"<[{id_}]>" for token, id_ in self._ids.items()}
        parts = filter(None, re.split(f"({pattern})", text))
        return " ".join(known.get(part) or literal(part) for part in parts)


def _channel(after_name: str, tag: str) -> str:
    return found[0] if (found := re.match(rf"{re.escape(tag)}\w+", after_name)) else ""


def _escaped(name: str) -> str:
    return name.replace(".", r"\.").replace("/", r"\/")


def _closed(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A function takes the parameters that it lists and no others, unless it says that it does."""
    is_listed = not schema or ("properties" in schema and not _COMBINERS & schema.keys())
    return {**({"additionalProperties": False} if is_listed else {}), **schema, "type": "object"}
