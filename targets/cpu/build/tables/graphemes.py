"""Grapheme clusters by the rules of Unicode's annex 29, as an automaton for charsmap.h.

Which characters each rule takes is found by questioning `tokenizers`. Flags are left out: a cluster
that holds one is too long to be mapped whole, wherever it ends.
"""

import collections
import functools
import struct

import numpy as np
from tokenizers import normalizers

from aotpack.targets.cpu.build.tables.unicode import class_table

Traits = frozenset[str]

_ACUTE, _JOINER, _EMOJI, _CONSONANT, _VIRAMA = "\u0301\u200d\u00a9\u0915\u094d"
_HANGUL = {
    "lead": [*range(0x1100, 0x1160), *range(0xA960, 0xA97D)],
    "vowel": [*range(0x1160, 0x11A8), *range(0xD7B0, 0xD7C7)],
    "trail": [*range(0x11A8, 0x1200), *range(0xD7CB, 0xD7FC)],
    "syllable": range(0xAC00, 0xD7A4),
    "open syllable": range(0xAC00, 0xD7A4, 28),  # which has no trailing consonant
}
# What may follow each part of a Hangul syllable. The first that a character is decides.
_HANGUL_FOLLOWERS = {
    "lead": {"lead", "vowel", "syllable"},
    "vowel": {"vowel", "trail"},
    "open syllable": {"vowel", "trail"},
    "syllable": {"trail"},
    "trail": {"trail"},
}


@functools.cache
def grapheme_tables() -> tuple[bytes, bytes]:
    """The classes of characters, and the transitions."""
    members: dict[Traits, list[int]] = {frozenset(): []}
    for point, traits in _traits().items():
        members.setdefault(frozenset(traits), []).append(point)
    classes = np.zeros(0x110000, np.uint32)
    for index, points in enumerate(members.values()):
        classes[points] = index
    states: list[Traits] = [frozenset()]
    transitions = []
    for state in states:  # which grows as it goes
        for character in members:
            if (following := _followers(state, character)) not in states:
                states.append(following)
            transitions.append(
                states.index(following) * len(members) * 2 + _joins(state, character)
            )
    return class_table(classes), np.array(transitions, "<u4").tobytes()


def _joins(state: Traits, character: Traits) -> bool:
    """A state is the traits that let a character join, and notes on a sequence under way."""
    return bool(state & character) or ("any" in state and "control" not in character)


def _followers(state: Traits, character: Traits) -> Traits:
    if "control" in character:
        return frozenset({"line feed"} if "return" in character else ())
    following = {"extends"}
    following |= next((x for part, x in _HANGUL_FOLLOWERS.items() if part in character), set())
    if "prepends" in character:
        following.add("any")
    if "emoji" in character or ("in emoji" in state and "extends emoji" in character):
        following.add("in emoji")
    if "in emoji" in state and "joiner" in character:
        following.add("emoji")
    if "consonant" in character:
        following.add("in conjunct")
    elif "in conjunct" in state and "extends conjunct" in character:
        following.add("in conjunct")
        if "consonant" in state or "links" in character:
            following.add("consonant")
    return frozenset(following)


def _traits() -> dict[int, set[str]]:
    ranges = (range(0x20, 0xAC00), range(0xF900, 0x20000), range(0xE0000, 0xE1000))
    every = [chr(point) for points in ranges for point in points]
    extending = _joined("a{}", every)
    others = sorted(set(every) - set(extending))
    emoji, consonant = _EMOJI + _ACUTE, _CONSONANT + _ACUTE
    kinds = {
        "extends": extending,
        "control": [*map(chr, range(0x20)), *set(others) - set(_joined("{}" + 2 * _ACUTE, others))],
        "return": ["\r"],
        "line feed": ["\n"],
        "joiner": [_JOINER],
        "prepends": _joined("{}a", others),
        "emoji": _joined("{}" + _JOINER + emoji, others),
        "extends emoji": _joined(_EMOJI + "{}" + _JOINER + emoji, extending),
        "consonant": _joined("{}" + _VIRAMA + consonant, others),
        "extends conjunct": _joined(_CONSONANT + _VIRAMA + "{}" + consonant, extending),
        "links": _joined(_CONSONANT + "{}" + consonant, extending),
        **{part: list(map(chr, points)) for part, points in _HANGUL.items()},
    }
    # Later versions of Unicode join some vowels of other scripts as they do Hangul's.
    before_vowels = _joined("{}\u1161" + _ACUTE, sorted(set(others) - set(kinds["prepends"])))
    kinds["vowel"] += _joined("{}\u11a8" + _ACUTE, before_vowels)
    traits = collections.defaultdict(set)
    for trait, characters in kinds.items():
        for character in sorted(characters):
            traits[ord(character)].add(trait)
    return dict(sorted(traits.items()))


def _joined(form: str, characters: list[str]) -> list[str]:
    """Those with which the form is one cluster. Parted, it would end in a short one."""
    texts = [form.replace("{}", character) for character in characters]
    counts = map(len, cluster_counter().normalize_str("\t".join(texts)).split("\t"))
    return [
        character
        for character, text, count in zip(characters, texts, counts, strict=True)
        if count == (1 if len(text.encode()) < 6 else len(text))
    ]


def cluster_counter() -> normalizers.Normalizer:
    """Keeps tabs. Gives an x for a cluster of under 6 bytes, or for each of its characters."""
    has_value, is_value, offset_shift = 1 << 8, 1 << 31, 10
    trie = [0] * 512
    for byte in range(1, 256):
        trie[byte] = byte | has_value | 256 << offset_shift
        trie[256 + byte] = is_value | (2 if byte == ord("\t") else 0)
    return normalizers.Precompiled(struct.pack("<513I", 4 * len(trie), *trie) + b"x\0\t\0")
