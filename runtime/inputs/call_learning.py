"""Finds the form of a tool call, from the text that a template writes for sample calls."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from aotpack.runtime.inputs.sample_turns import IDS, Samples, calling
from aotpack.runtime.inputs.tool_history import TemplateNeeds
from aotpack.runtime.outputs.call_arguments import Call, json_value
from aotpack.runtime.outputs.message_form import CALL_ID, TAG, CallForm, MessageForm, Pairs
from aotpack.runtime.outputs.message_parser import MessageParser, whole_calls

# What the model would write for these calls. It is empty if the template refuses them.
Writer = Callable[[Sequence[Call]], str]

NAME, OTHER_NAME = "sample_function", "other_function"
_ARGUMENTS = {"key_one": "value_one", "key_two": "value_two"}
SAMPLE: Call = (NAME, _ARGUMENTS)
_NUMBER, _MARKUP = 73519, "one < two"
_CHECK = {"key_one": "a b", "key_two": _NUMBER}
_UNIT = re.compile(rf"{TAG.pattern}|</|\w+|.", re.DOTALL)
_EMPTY_PAIR = re.compile(rf"\s*({TAG.pattern})\s*({TAG.pattern})")
_USUAL_ID = "call_" + "0" * 24
ABOUT_THINKING = re.compile(r"think|thought|reason|analy", re.IGNORECASE)


def learn_calls(samples: Samples) -> tuple[CallForm | None, TemplateNeeds]:
    """The form, and what the template needs in order to write it."""
    cases = product((False, True), repeat=3) if "tool_calls" in samples.source else ()
    for no_text, as_text, short_ids in cases:
        needs = TemplateNeeds(short_ids, as_text, no_text)
        is_written = NAME in samples.written(needs.adapt(calling([SAMPLE], [_USUAL_ID])))
        if is_written and (form := _checked_form(partial(_write, samples, needs))):
            return form, replace(needs, one_call_a_turn=form.between is None)
    return None, TemplateNeeds()


def _write(samples: Samples, needs: TemplateNeeds, calls: Sequence[Call]) -> str:
    """A turn of calls, without what it shares with a turn that answers."""
    text, (before, after) = samples.written(needs.adapt(calling(calls))), samples.around_answer
    text = text[len(shared_start(before, text.partition(NAME)[0])) :]
    if (pair := _EMPTY_PAIR.match(text)) and all(map(ABOUT_THINKING.search, pair.groups())):
        text = text[pair.end() :]  # empty reasoning, which some write before each call
    return samples.until_end(text.removesuffix(after))


def _checked_form(write: Writer) -> CallForm | None:
    """None unless the parser then reads other sample calls back."""
    try:
        form = _form(write)
    except ValueError:  # the text lacks a part of the sample
        return None
    calls: list[Call] = [(NAME, _CHECK), (OTHER_NAME, {})][: 1 if form.between is None else 2]
    schemas = {name: {"properties": {"key_two": {"type": "integer"}}} for name, _ in calls}
    parsed = MessageParser(MessageForm(form), "over", schemas).push(write(calls), final=True)
    found = [(name, json_value(arguments)) for name, arguments in whole_calls(parsed.calls)]
    return form if found == calls and not parsed.content.strip() else None


def shared_start(first: str, second: str) -> str:
    """It never ends inside a tag or a word."""
    shared = []
    for a, b in zip(_UNIT.findall(first), _UNIT.findall(second), strict=False):
        if a != b:
            break
        shared.append(a)
    return "".join(shared)


def _form(write: Writer) -> CallForm:
    one, two = write([SAMPLE]), write([SAMPLE, (OTHER_NAME, _ARGUMENTS)])
    form = _syntax(one, write)
    start, end = _span(one, NAME, form)
    opening = one[:start]
    if not opening.strip() or TAG.match(opening.lstrip()):
        opening = opening.lstrip()
    between, closing = None, one[end:]
    if OTHER_NAME in two:
        start, end = _span(two, OTHER_NAME, form)
        between = two[_span(two, NAME, form)[1] : start]
        closing = max(closing, two[end:], key=len)  # some forget part of it after a lone call
    if IDS[0] in opening + closing or not (opening or form.syntax == "object"):
        raise ValueError("no fixed marks tell such a call from text")
    return replace(form, opening=opening, between=between, closing=closing.rstrip())


def _syntax(text: str, write: Writer) -> CallForm:
    """A form that lacks the marks around its calls."""
    blank = CallForm("", None, "")
    if found := _object_around(text, NAME):
        keys = {json.dumps(value): key for key, value in found[0].items()}
        if arguments_key := keys.get(json.dumps(_ARGUMENTS)):
            return replace(blank, name_key=keys[json.dumps(NAME)], arguments_key=arguments_key)
    before_key, before_value = _gap(text, NAME, "key_one"), _gap(text, "key_one", "value_one")
    after_name, brace, after_brace = before_key.replace(IDS[0], CALL_ID).rpartition("{")
    if brace and after_brace.strip() == '"':
        return replace(blank, syntax="json", after_name=after_name)
    if brace and before_value.startswith(":") and (quote := before_value[1:].strip()):
        return replace(blank, syntax="quoted", after_name=after_name, quote=quote)
    if before_key == "(":
        return replace(blank, syntax="python")
    after_name = shared_start(before_key, write([(NAME, {})]).partition(NAME)[2])
    before_key = before_key[len(after_name) :]
    after_value = _gap(text, "value_one", "key_two").removesuffix(before_key).rstrip()
    before_other = _gap(write([(NAME, {"key_one": _NUMBER})]), "key_one", str(_NUMBER))
    if not all(mark.strip() for mark in (before_key, before_value, before_other, after_value)):
        raise ValueError("an argument has no marks")
    marked = _gap(write([(NAME, {"key_one": _MARKUP})]), "key_one" + before_value, after_value)
    start, markup, end = marked.partition(_MARKUP)
    wrapping = (start, end) if markup else ("", "")
    pairs = Pairs(before_key, before_value, before_other, after_value, wrapping)
    return replace(blank, syntax="pairs", after_name=after_name, pairs=pairs)


def _span(text: str, name: str, form: CallForm) -> tuple[int, int]:
    """Where the call with this name begins and ends, without the marks around it."""
    if form.syntax == "object":
        if not (found := _object_around(text, name)):
            raise ValueError("the call is not an object")
        return found[1:]
    start = text.index(name)
    last = form.pairs.after_value if form.pairs else ")" if form.syntax == "python" else "}"
    return start, text.index(last, text.index("value_two", start)) + len(last)


def _object_around(text: str, name: str) -> tuple[dict[str, Any], int, int] | None:
    start = text.index(name)
    while (start := text.rfind("{", 0, start)) >= 0:
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, start)
            if name in value.values():
                return value, start, end
    return None


def _gap(text: str, first: str, second: str) -> str:
    start = text.index(first) + len(first)
    return text[start : text.index(second, start)]
