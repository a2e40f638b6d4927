"""The chats on which a template's forms are learned and checked."""

import itertools
import string
from collections.abc import Collection, Iterator

from aotpack.targets.cpu.build.tables.chat_forms import Chat, Message, Part

_MEDIA = {"p": Part.PICTURE, "c": Part.CLIP}
_ROLES = {"S": "system", "A": "assistant"}
# All that Python strips, and last two that it does not.
_EDGE = "\n\n \t\r\v\f\x1c\x1d\x1e\x1f\x85\xa0"
_EDGE += "\u1680\u2000\u200a\u2028\u2029\u202f\u205f\u3000\u200b\ufeff"
_ODD_TEXT = f"{_EDGE}{string.printable}  e\u0301 É 中 😀 {{{{ 1 }}}} %s{_EDGE[::-1]}"
_MOST_TURNS, _MOST_WORDS = 300, 100_000

# Shapes, and the messages of each that get a phrase together. They all have one role. A template
# may treat the first or the last message of a role in a way of its own.
PLACES_OF_PHRASES = {
    "U": [[0]],
    "pU": [[0]],
    "S U": [[0]],
    "U A U A U": [[0, 2], [1, 3], [4]],
    "S U A U": [[0], [1, 3]],
    "U A": [[1]],
}


def uses_of(phrases: list[str]) -> Iterator[tuple[str, str]]:
    """Texts that equal a phrase, hold it, or lie between it and the next, each after its phrase."""
    for phrase in phrases:
        yield phrase, phrase
        yield phrase, f"{phrase}a{phrase}b{phrase}"
    for start, end in itertools.pairwise(phrases):
        yield start, f"{start}a{end}"


def chat_of(shape: str) -> Chat:
    """A word is a message: S, A or U by its role, with p for a picture and c for a clip. A user's
    has text only if it has the U."""
    return [
        Message(
            _ROLES.get(word, "user"),
            f"Text{index}x" if word[-1].isupper() else "",
            tuple(_MEDIA[letter] for letter in word if letter in _MEDIA),
        )
        for index, word in enumerate(shape.split())
    ]


def shapes(media: Collection[Part]) -> list[Chat]:
    """Between them they have every joint, most of them in several places."""
    found = [" ".join(roles) for n in (1, 2, 3) for roles in itertools.product("UA", repeat=n)]
    found += ["U A U A U", "U A U A", "U A A U"]
    for x in (letter for letter, part in _MEDIA.items() if part in media):
        found += [f"{x}U", f"{x}U A {x}U A {x}U", f"{x * 3}U", f"{x * 2}U A U A {x * 2}U"]
        found += [x, f"{x} A {x} A {x}", f"{x} A", f"U {x} U {x}", f"{x} {x} {x} U"]
    if len(media) > 1:
        found += ["pcpU", "cpU A pU A cU", "p c p c", "c p"]
    return [chat_of(shape) for shape in (*found, "S", *(f"S {shape}" for shape in found))]


def with_texts(chat: Chat, text: str, places: Collection[int] | None = None) -> Chat:
    return [
        message._replace(text=text)
        if message.text and (places is None or index in places)
        else message
        for index, message in enumerate(chat)
    ]


def with_answers(chat: Chat, text: str) -> Chat:
    return [each._replace(text=text) if each.role == "assistant" else each for each in chat]


def blank_chats(chat: Chat) -> Iterator[Chat]:
    turns = [index for index, each in enumerate(chat) if each.role != "system" and each.text]
    groups = [turns] if turns else []
    if len(chat) <= 4 and not any(each.media for each in chat):
        groups += [[index] for index in range(len(chat)) if [index] != turns]
    if chat[0].role == "system" and len(chat) <= 2:
        groups += [[0], list(range(len(chat)))]
    for places, text in itertools.product(groups, ("", "\n \n")):
        yield with_texts(chat, text, places)


def reasoning_chats(chat: Chat, end: str) -> Iterator[Chat]:
    if end and any(message.role == "assistant" for message in chat):
        start = end.replace("/", "", 1)
        yield with_answers(chat, reasoned(end))
        if not any(message.media for message in chat):
            yield with_answers(chat, f"One{end}Two{start}Three{end}{_EDGE}Answer{_EDGE[::-1]}")
            yield with_answers(chat, f"{end}Answer")
            yield with_answers(chat, f"Thought{end}\n")


def reasoned(end: str) -> str:
    return f"{end.replace('/', '', 1)}\nThought\n{end}\n\n Answer"


def odd_chats(chat: Chat, without: Collection[str], largest_number: int) -> Iterator[Chat]:
    """Texts that a filter would change, and that all equal each other."""
    text = _ODD_TEXT
    for phrase in without:
        text = text.replace(phrase, "")
    yield with_texts(chat, text)
    if len(chat) <= 4 and not any(each.media for each in chat):
        yield with_texts(chat, "x")
        yield with_texts(chat, "A b " * (200 + min(largest_number, _MOST_WORDS)))


def long_chat(largest_number: int) -> Chat:
    return chat_of("U A " * (6 + min(largest_number, _MOST_TURNS)) + "U")
