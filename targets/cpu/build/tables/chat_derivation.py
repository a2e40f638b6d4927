"""Learns a chat template's forms from what it writes, and finds where they do not hold."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from typing import Any

from aotpack.runtime.errors import RequestError
from aotpack.targets.cpu.build.tables import chat_probes as probes
from aotpack.targets.cpu.build.tables.chat_forms import (
    DATE_FIELDS,
    SYSTEM_FIELD,
    Chat,
    Form,
    Forms,
    Part,
    Refusal,
    Strip,
    Trait,
    Trim,
    joints_of,
)
from aotpack.targets.cpu.build.tables.chat_source import Source

Render = Callable[[Chat, Mapping[str, Any]], str]

_WORDS = {
    Trait.SYSTEM: "a system message",
    Trait.HISTORY: "several turns",
    Trait.PICTURE: "a picture",
    Trait.CLIP: "a clip",
    Trait.SEVERAL: "several pictures or clips in one message",
    Trait.NO_TEXT: "a picture or a clip that has no text",
    Trait.OUT_OF_TURN: "turns that do not alternate from the user's on",
    Trait.NO_QUESTION: "a last message that is not the user's",
    Trait.REASONING: "an answer that holds reasoning",
    Trait.BLANK_SYSTEM: "a blank system message",
    Trait.BLANK: "a blank message",
}
_RARE = int(
    Trait.OUT_OF_TURN | Trait.NO_QUESTION | Trait.REASONING | Trait.BLANK_SYSTEM | Trait.BLANK
)
_COMMON = int(Trait.SYSTEM | Trait.HISTORY)
_NO_FORM = "its chat template has no fixed form for that, so write the prompt as text"

# What is left of this around a text shows how it was stripped. No markup has so many newlines.
_NEWLINES, _SPACE = "\n" * 9, "\u2003"
_PADDED = rf"({_NEWLINES})?({_SPACE})?Text(\d+)x({_SPACE})?({_NEWLINES})?"

# Forms are learned with fields for the date, and checked on this day.
_SOME_DAY = date(2001, 2, 3)
_MONTHS = {"%b": "Feb", "%B": "February"}  # whatever the locale
_DATE = {
    ord(field): _MONTHS.get(code, f"{_SOME_DAY:{code}}") for code, field in DATE_FIELDS.items()
}


def derive(render: Render, placeholders: Mapping[Part, str], source: Source) -> Forms:
    return _Derivation(render, placeholders, source).run()


def with_other_ending(table: Forms, render: Render, other: Render) -> Forms | None:
    """The forms of `other`, which differs from `render` only in a fixed ending. That saves a
    derivation. None if the ending cannot be a form's."""
    try:
        old, new = (each(probes.chat_of("U"), {"strftime_now": str}) for each in (render, other))
    except RequestError:
        return None
    shared = len(list(itertools.takewhile(bool, map(str.__eq__, old, new))))
    old, new = old[shared:], new[shared:]
    if any(field in new for field in (SYSTEM_FIELD, *DATE_FIELDS.values())):
        return None
    endings = {
        joint: form._replace(markup=form.markup.removesuffix(old) + new)
        for joint, form in table.forms.items()
        if joint.part == Part.EDGE
    }
    return dataclasses.replace(table, forms=table.forms | endings)


class _Derivation:
    def __init__(self, render: Render, placeholders: Mapping[Part, str], source: Source) -> None:
        self._render, self._placeholders, self._source = render, placeholders, source
        self._anchors = re.compile("|".join([_PADDED, *map(re.escape, placeholders.values())]))
        self._table = Forms()
        self._date: Mapping[int, str] = {}  # until the template asks for it

    def run(self) -> Forms:
        table, (phrases, largest_number, _) = self._table, self._source
        for part, trait in ((Part.PICTURE, Trait.PICTURE), (Part.CLIP, Trait.CLIP)):
            if part not in self._placeholders:
                reason = f"this model takes no {part.name.lower()}s"
                table.refusals.append(Refusal(reason, int(trait)))
        shapes = probes.shapes(self._placeholders)
        self._try_each(shapes, self._learn)
        shapes = [chat for chat in shapes if not table.refuses(chat)]
        self._find_reasoning_end(phrases)
        variants = [each for chat in shapes for each in probes.blank_chats(chat)]
        for chat in shapes:
            variants += probes.reasoning_chats(chat, table.reasoning_end)
        self._try_each(variants, self._fault)
        self._find_refused_phrases(phrases)
        refused = [refusal.phrase for refusal in table.refusals if refusal.phrase]
        variants = [probes.long_chat(largest_number)]
        for chat in shapes:
            variants += probes.odd_chats(chat, refused, largest_number)
        self._try_each(variants, self._fault)
        return table

    def _try_each(self, chats: Iterable[Chat], fault_of: Callable[[Chat], str | None]) -> None:
        """The plainest go first, so that a fault is blamed on as few traits as explain it."""
        table = self._table
        ranked = [(table.traits_of(chat), chat) for chat in chats]
        ranked.sort(key=lambda each: ((each[0] & _RARE).bit_count(), each[0].bit_count()))
        for traits, chat in ranked:
            if not table.refuses(chat, traits) and (fault := fault_of(chat)):
                # A rare shape has too few probes to show that it holds without the common traits.
                blamed = traits & ~_COMMON if traits & _RARE else traits
                words = " and ".join(words for trait, words in _WORDS.items() if blamed & trait)
                what = f"chat with {words}" if blamed else "messages"
                table.refusals.append(Refusal(f"this model takes no {what}: {fault}", blamed))

    def _learn(self, chat: Chat) -> str | None:
        """Adds the forms that are new in this chat, if it then comes out right."""
        padded = [
            each._replace(text=each.text and f"{_NEWLINES}{_SPACE}{each.text}{_SPACE}{_NEWLINES}")
            for each in chat
        ]
        try:
            rendered = self._render(padded, {"strftime_now": self._date_fields})
        except RequestError as error:
            return _refused_by_template(error)
        known = self._table.forms
        joints = (joint for joint, _ in joints_of(chat))
        found = self._split(rendered, has_system=chat[0].role == "system")
        self._table.forms = dict(zip(joints, found, strict=False)) | known
        fault = self._fault(chat) if self._table.write(padded, {}) == rendered else _NO_FORM
        if fault:
            self._table.forms = known
        return fault

    def _split(self, rendered: str, has_system: bool) -> list[Form]:
        forms, markup, system_trim, start = [], "", Trim(), 0
        for anchor in self._anchors.finditer(rendered):
            markup, start = markup + rendered[start : anchor.start()], anchor.end()
            trim = Trim(_strip(anchor[1], anchor[2]), _strip(anchor[5], anchor[4]))
            if has_system and anchor[3] == "0":
                markup, system_trim = markup + SYSTEM_FIELD, trim
                continue
            is_text = anchor[3] is not None
            forms.append(
                Form(markup, trim, system_trim)
                if is_text
                else Form(markup + anchor[0], Trim(), system_trim)
            )
            markup, system_trim = "", Trim()
        return [*forms, Form(markup + rendered[start:], Trim(), system_trim)]

    def _fault(self, chat: Chat) -> str | None:
        """Why the forms do not give what the template does, if they give anything."""
        if (written := self._table.write(chat, self._date)) is None:
            return None
        try:
            rendered = self._render(chat, {"strftime_now": self._date_text})
        except RequestError as error:
            return _refused_by_template(error)
        return None if written == rendered else _NO_FORM

    def _find_reasoning_end(self, phrases: Iterable[str]) -> None:
        table, chat = self._table, probes.chat_of("U A U")
        for phrase in () if table.refuses(chat) else phrases:
            reasoned = probes.with_answers(chat, probes.reasoned(phrase))
            if not self._fault(probes.with_answers(chat, f"Thought{phrase}Answer")):
                continue
            for strip in Strip:
                table.reasoning_end, table.after_reasoning = phrase, strip
                if not self._fault(reasoned):
                    return
            table.reasoning_end = ""

    def _find_refused_phrases(self, phrases: list[str]) -> None:
        """A template may act on a phrase in a message, such as <tool_response> or /no_think."""
        table = self._table
        for shape, groups in probes.PLACES_OF_PHRASES.items():
            chat = probes.chat_of(shape)
            reasoned = probes.with_answers(chat, probes.reasoned(table.reasoning_end))
            chat = chat if table.refuses(reasoned) else reasoned
            if not table.refuses(chat):
                for places, (phrase, text) in itertools.product(groups, probes.uses_of(phrases)):
                    self._try_phrase(chat, places, phrase, text)

    def _try_phrase(self, chat: Chat, places: list[int], phrase: str, text: str) -> None:
        table, role = self._table, chat[places[0]].role
        probe = probes.with_texts(chat, text, places)
        if table.refuses(probe) or not (fault := self._fault(probe)):
            return
        reason = f"this model takes no {role} message that holds {phrase!r}: {fault}"
        table.refusals.append(Refusal(reason, 0, role, phrase))
        # A refusal matches exactly, so it cannot stand for a template that ignores case.
        self._try_each([probes.with_texts(chat, text.swapcase(), places)], self._fault)

    def _date_fields(self, pattern: str) -> str:
        self._date = _DATE
        if unknown := set(re.findall("%.?", pattern)) - DATE_FIELDS.keys():
            raise ValueError(f"the C library cannot write {min(unknown)} of the date or time")
        return re.sub("%.", lambda code: DATE_FIELDS[code[0]], pattern)

    def _date_text(self, pattern: str) -> str:
        return self._date_fields(pattern).translate(_DATE)


def _strip(newlines: str | None, space: str | None) -> Strip:
    return Strip.NOTHING if newlines else Strip.NEWLINES if space else Strip.WHITESPACE


def _refused_by_template(error: RequestError) -> str:
    """The refusal also covers chats that the template would take."""
    return str(error).replace("refused the messages", "refuses some such chats", 1)
