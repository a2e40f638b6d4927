"""A chat template as a table of forms. library/prompt/chat.c walks it just as `Forms.write` does.

A chat is a run of parts: texts, pictures and clips. A form is the markup that leads from one part
to the next. A system message is not a part but a field of the forms, since some templates fold it
into a user's turn.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag, auto
from typing import NamedTuple

SYSTEM_FIELD = "\1"
DATE_FIELDS = {"%d": "\2", "%m": "\3", "%Y": "\4", "%b": "\5", "%B": "\6"}


class Part(IntEnum):
    EDGE = 0  # the prompt's start or end
    USER = 1
    ASSISTANT = 2
    PICTURE = 3
    CLIP = 4


class Place(IntEnum):
    WITHIN_TURN = 0
    NEW_TURN = 1
    LAST_TURN = 2


class Strip(IntEnum):
    NOTHING = 0
    NEWLINES = 1
    WHITESPACE = 2

    @property
    def characters(self) -> str | None:
        return ("", "\n", None)[self]


class Trait(IntFlag):
    """What a chat may have that a template may treat in a way of its own."""

    SYSTEM = auto()
    HISTORY = auto()
    PICTURE = auto()
    CLIP = auto()
    SEVERAL = auto()
    NO_TEXT = auto()
    OUT_OF_TURN = auto()
    NO_QUESTION = auto()
    REASONING = auto()
    BLANK_SYSTEM = auto()
    BLANK = auto()


class Message(NamedTuple):
    role: str
    text: str
    media: tuple[Part, ...] = ()

    @property
    def parts(self) -> tuple[Part, ...]:
        if self.media and not self.text:
            return self.media
        return (*self.media, Part.USER if self.role == "user" else Part.ASSISTANT)


Chat = Sequence[Message]


class Joint(NamedTuple):
    has_system: bool
    place: Place
    previous: Part
    part: Part


class Trim(NamedTuple):
    left: Strip = Strip.NOTHING
    right: Strip = Strip.NOTHING

    def of(self, text: str) -> str:
        return text.lstrip(self.left.characters).rstrip(self.right.characters)


class Form(NamedTuple):
    markup: str  # that of a picture or a clip ends in its placeholder
    trim: Trim
    system_trim: Trim


class Refusal(NamedTuple):
    """Of any chat that has all these traits, and the phrase, if any, in a message of that role."""

    reason: str
    traits: int = 0
    role: str = "user"
    phrase: str = ""


@dataclass
class Forms:
    forms: dict[Joint, Form] = field(default_factory=dict)
    refusals: list[Refusal] = field(default_factory=list)
    reasoning_end: str = ""  # an assistant's text loses all up to the last of these
    after_reasoning: Strip = Strip.NOTHING

    def write(self, chat: Chat, date: Mapping[int, str]) -> str | None:
        """None if a form is missing. `date` gives each date field's text."""
        pieces = []
        for joint, text in joints_of(chat):
            if not (form := self.forms.get(joint)):
                return None
            markup = form.markup.translate(date) if date else form.markup
            if SYSTEM_FIELD in markup:
                markup = markup.replace(SYSTEM_FIELD, form.system_trim.of(chat[0].text))
            text = form.trim.of(text)
            pieces += [markup, self._answer(text) if joint.part == Part.ASSISTANT else text]
        return "".join(pieces)

    def refuses(self, chat: Chat, traits: int | None = None) -> bool:
        traits = self.traits_of(chat) if traits is None else traits
        return any(
            refusal.traits & traits == refusal.traits
            and (
                not refusal.phrase
                or any(each.role == refusal.role and refusal.phrase in each.text for each in chat)
            )
            for refusal in self.refusals
        )

    def traits_of(self, chat: Chat) -> int:
        has_system = chat[0].role == "system"
        turns = chat[has_system:]
        found = {
            Trait.SYSTEM: has_system,
            Trait.BLANK_SYSTEM: has_system and not chat[0].text.strip(),
            Trait.HISTORY: len(turns) > 1,
            Trait.OUT_OF_TURN: not turns,
            Trait.NO_QUESTION: chat[-1].role != "user",
        }
        traits = {trait for trait, is_there in found.items() if is_there}
        for index, (role, text, media) in enumerate(turns):
            if role != ("user", "assistant")[index % 2]:
                traits.add(Trait.OUT_OF_TURN)
            if role == "assistant" and (answer := self._answer(text)) != text:
                traits.add(Trait.REASONING)
                text = answer
            traits.update(Trait.CLIP if part == Part.CLIP else Trait.PICTURE for part in media)
            if len(media) > 1:
                traits.add(Trait.SEVERAL)
            if not text.strip():
                traits.add(Trait.NO_TEXT if media and not text else Trait.BLANK)
        return sum(traits)

    def _answer(self, text: str) -> str:
        if not self.reasoning_end or self.reasoning_end not in text:
            return text
        return text.split(self.reasoning_end)[-1].lstrip(self.after_reasoning.characters)


def joints_of(chat: Chat) -> Iterator[tuple[Joint, str]]:
    """Each with the text that follows its markup."""
    has_system = chat[0].role == "system"
    previous = Part.EDGE
    for index, turn in enumerate(chat[has_system:], has_system):
        place = Place.LAST_TURN if index == len(chat) - 1 else Place.NEW_TURN
        for part in turn.parts:
            yield Joint(has_system, place, previous, part), "" if part in turn.media else turn.text
            place, previous = Place.WITHIN_TURN, part
    yield Joint(has_system, Place.LAST_TURN, previous, Part.EDGE), ""
