"""A tokenizer's normalizers and pre-tokenizers, as the stages of library/tokenizer/tokenizer.h."""

import base64
import enum
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from aotpack.targets.cpu.build.tables import unicode
from aotpack.targets.cpu.build.tables.graphemes import grapheme_tables

Json = Mapping[str, Any]


class UnmatchedError(Exception):
    """Its message follows "because its tokenizer"."""


class Kind(enum.IntEnum):
    """Beside each are its option and its table. Files hold these numbers, so none may change."""

    ADDED_TOKENS = 0  # the classes of spaces, and of a word's characters as letters
    ADDED_NORMALIZED_TOKENS = 1  # the same
    MAP_CHARACTERS = 2  # the number of runs; as in library/tokenizer/normalizers.h
    APPLY_CHARSMAP = 3  # the classes of graphemes
    NORMALIZE_NFD = 4  # combining classes
    NORMALIZE_NFC = 5  # the same
    REPLACE_STRING = 6  # the pattern's length; the pattern and then its replacement
    REPLACE_RUN = 7  # the same, and the pattern's last character may repeat
    PREPEND_STRING = 8  # when; the string
    STRIP_SPACES = 9  # which sides; the class of spaces
    SPLIT_AT_CHARACTERS = 10  # where to cut; the class of delimiters
    GPT2_WORDS = 11  # the classes of letters, numbers and spaces
    GPT4_WORDS = 12  # the most digits in a word; the same
    TEKKEN_WORDS = 13  # the same, with the cases of letters
    O200K_WORDS = 14  # the same
    BPE_MODEL = 15  # as in library/tokenizer/bpe.h
    WORDPIECE_MODEL = 16  # the most characters in a word; the bytes that mark a continuation
    UNIGRAM_MODEL = 17


class Stage(NamedTuple):
    kind: Kind
    option: int = 0
    table: bytes = b""
    sections: Mapping[str, bytes] = MappingProxyType({})  # any others that it reads


_ALWAYS, _IF_ABSENT, _AT_START_IF_ABSENT = range(3)
_BEFORE, _AFTER, _DROPPED = 1, 2, 4
_CUTS = {
    "Isolated": _BEFORE | _AFTER,
    "MergedWithNext": _BEFORE,
    "MergedWithPrevious": _AFTER,
    "Removed": _BEFORE | _DROPPED,
}
_LETTERS = r"\p{L}"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"


def _patterns() -> Iterator[tuple[str, tuple[Kind, int, str]]]:
    """Each regular expression that words.c writes out, its stage, and its letters."""
    lead, spaces = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits, number in ((1, r"\p{N}"), (3, r"\p{N}{1,3}")):
        for letters, letter in ((_LETTERS, _LETTERS), (r"\p{L}\p{M}", r"[\p{L}\p{M}]")):
            rest = rf"{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{spaces}"
            yield f"{_CONTRACTION}|{lead}{letter}+|{rest}", (Kind.GPT4_WORDS, digits, letters)
        for kind, ending in ((Kind.TEKKEN_WORDS, ""), (Kind.O200K_WORDS, f"{_CONTRACTION}?")):
            words = f"{lead}[{_UPPER}]*[{_LOWER}]+{ending}|{lead}[{_UPPER}]+[{_LOWER}]*{ending}"
            yield (
                rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{spaces}",
                (kind, digits, _LETTERS),
            )


_PATTERNS = dict(_patterns())


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnmatchedError(otherwise)


def integers(values: Iterable[int]) -> bytes:
    return np.fromiter(values, "<i4").tobytes()


def steps_of(component: Json | None, key: str) -> list[Json]:
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [step for inner in component[key] for step in steps_of(inner, key)]


def normalizer_stages(steps: list[Json]) -> list[Stage]:
    require(sum(step["type"] == "Precompiled" for step in steps) < 2, "has two charsmaps")
    return [stage for step in steps for stage in _normalizing(step)]


def _normalizing(step: Json) -> list[Stage]:
    match step:
        case {"type": "NFC" | "NFD" as form}:
            return [_normal_form(form)]
        case {"type": "NFKC" | "NFKD" as form}:
            return [_mapping("NFKD"), _normal_form(form.replace("K", ""))]
        case {"type": "Lowercase" | "StripAccents" | "Nmt" as name}:
            return [_mapping(name)]
        case {"type": "BertNormalizer", "lowercase": lowers, "strip_accents": strips}:
            strips = lowers if strips is None else strips
            cleans = step["clean_text"], step["handle_chinese_chars"]
            return [
                *([_mapping("BertNormalizer", *cleans, False, False)] if any(cleans) else []),
                *([_normal_form("NFD")] if strips else []),
                *(
                    [_mapping("BertNormalizer", False, False, strips, lowers)]
                    if strips or lowers
                    else []
                ),
            ]
        case {"type": "Precompiled", "precompiled_charsmap": charsmap}:
            return [_charsmap(base64.b64decode(charsmap))]
        case {"type": "Replace", "pattern": {"String": pattern}, "content": content} if pattern:
            return [_replacing(pattern, content)]
        case {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": content}:
            return [_replacing("  ", content)._replace(kind=Kind.REPLACE_RUN)]
        case {"type": "Prepend", "prepend": prefix}:
            return [_prepending(prefix, _ALWAYS)]
        case {"type": "Strip", "strip_left": left, "strip_right": right}:
            return [Stage(Kind.STRIP_SPACES, left | right << 1, unicode.space_classes())]
    raise UnmatchedError(f"normalizes by {_named(step)}")


def _named(step: Json) -> str:
    return " ".join([step["type"], *map(repr, step.get("pattern", {}).values())])


def _normal_form(form: str) -> Stage:
    return Stage(Kind[f"NORMALIZE_{form}"], 0, unicode.combining_classes(), unicode.normalization())


def _mapping(normalizer: str, *settings: bool) -> Stage:
    return Stage(Kind.MAP_CHARACTERS, *unicode.character_map(normalizer, *settings))


def _charsmap(charsmap: bytes) -> Stage:
    trie_end = 4 + int.from_bytes(charsmap[:4], "little")
    classes, transitions = grapheme_tables()
    sections = {
        "charsmap_trie": charsmap[4:trie_end],
        "charsmap_replacements": charsmap[trie_end:],
        "grapheme_transitions": transitions,
    }
    return Stage(Kind.APPLY_CHARSMAP, 0, classes, sections)


def _replacing(pattern: str, content: str) -> Stage:
    return Stage(Kind.REPLACE_STRING, len(pattern), integers(map(ord, pattern + content)))


def _prepending(prefix: str, when: int) -> Stage:
    return Stage(Kind.PREPEND_STRING, when, integers(map(ord, prefix)))


def pre_tokenizer_stages(steps: list[Json], normalizers: list[Json]) -> list[Stage]:
    for index, step in enumerate(steps):
        # The library knows where a text starts only if nothing has cut that off or cut it up.
        is_whole = not index and all(each["type"] == "Lowercase" for each in normalizers)
        is_late = step.get("prepend_scheme") == "first" and not is_whole
        require(not is_late, "marks a text's first word only after changing the text")
        require(step["type"] != "ByteLevel" or index == len(steps) - 1, "splits after ByteLevel")
    return [stage for step in steps for stage in _splitting(step)]


def _splitting(step: Json) -> list[Stage]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": prepends, "use_regex": splits}:
            return [
                *([_prepending(" ", _IF_ABSENT)] if prepends else []),
                *([_words(Kind.GPT2_WORDS, 0, _LETTERS)] if splits else []),
            ]
        # These patterns match every character, so to remove what they do not match is the same.
        case {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior} if (
            regex in _PATTERNS and behavior == ("Removed" if step["invert"] else "Isolated")
        ):
            return [_words(*_PATTERNS[regex])]
        case {"type": "Split", "pattern": {"String": mark}, "behavior": behavior} if (
            len(mark) == 1 and behavior in _CUTS and not step["invert"]
        ):
            return [_cutting(mark, behavior)]
        case {"type": "Digits", "individual_digits": True}:
            return [_cutting(unicode.digits(), "Isolated")]
        case {"type": "WhitespaceSplit"}:
            return [_cutting(unicode.spaces(), "Removed")]
        case {"type": "BertPreTokenizer"}:
            return [
                _cutting(unicode.spaces(), "Removed"),
                _cutting(unicode.punctuation(), "Isolated"),
            ]
        case {"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme}:
            when = {"always": _IF_ABSENT, "first": _AT_START_IF_ABSENT}.get(scheme)
            return [
                _replacing(" ", mark),
                *([_prepending(mark, when)] if when else []),
                *([_cutting(mark, "MergedWithNext")] if step["split"] else []),
            ]
    raise UnmatchedError(f"splits words by {_named(step)}")


def _words(kind: Kind, digits: int, letters: str) -> Stage:
    cases = (_UPPER, _LOWER) if kind in (Kind.TEKKEN_WORDS, Kind.O200K_WORDS) else ()
    return Stage(kind, digits, unicode.word_classes(letters, *cases))


def _cutting(delimiters: str, behavior: str) -> Stage:
    return Stage(Kind.SPLIT_AT_CHARACTERS, _CUTS[behavior], unicode.delimiter_classes(delimiters))
