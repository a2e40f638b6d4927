"""Unicode tables for the C library's tokenizer, in the forms of library/unicode.h.

They are found by questioning `tokenizers`. Its regular expressions, its digits and its normalizer
each follow another version of Unicode, and Python's own tables agree with none of them.
"""

import functools
import itertools

import numpy as np
from tokenizers import Regex, normalizers, pre_tokenizers

_LETTER, _NUMBER, _SPACE, _DIGIT = 1, 2, 3, 4
_COMBINING_SHIFT, _START_SHIFT = 3, 11
_HANGUL_SYLLABLES = range(0xAC00, 0xD7A4)  # which decompose by arithmetic
_LAST_MARK = "\u0345"  # alone in the highest combining class


@functools.cache
def character_classes(letters: str, with_combining: bool) -> bytes:
    """`letters` is what stands between the brackets of a regular expression."""
    classes = np.zeros(0x110000, np.uint32)
    for kind, members in ((_LETTER, letters), (_NUMBER, r"\p{N}"), (_SPACE, r"\s")):
        kept = normalizers.Replace(Regex(f"[^{members}]+"), "").normalize_str(_characters())
        classes[_code_points(kept)] = kind
    classes[_code_points(_digits())] |= _DIGIT
    for rank, marks in enumerate(_combining_classes() if with_combining else [], start=1):
        classes[_code_points(marks)] |= rank << _COMBINING_SHIFT
    starts = np.flatnonzero(np.diff(classes, prepend=-1))
    return bytes((starts << _START_SHIFT | classes[starts]).astype("<u4"))


@functools.cache
def normalization() -> dict[str, bytes]:
    nfc = normalizers.NFC().normalize_str
    decompositions, compositions = [], []
    for character, parts in zip(_characters(), _decomposed_after(""), strict=True):
        if parts != character and ord(character) not in _HANGUL_SYLLABLES:
            decompositions.append(_code_points(character + parts.ljust(4, "\0")))
            if nfc(parts) == character:
                compositions.append(_code_points(nfc(parts[:-1]) + parts[-1] + character))
    return {
        "decompositions": np.array(decompositions, "<u4").tobytes(),
        "compositions": np.array(sorted(compositions), "<u4").tobytes(),
    }


@functools.cache
def _characters() -> str:
    """All but NUL, surrogates, private use and the empty planes, which are in no class."""
    ranges = (range(1, 0xD800), range(0xF900, 0x40000), range(0xE0000, 0xE1000))
    return "".join(map(chr, itertools.chain(*ranges)))


@functools.cache
def _digits() -> str:
    # Between NULs, only a digit makes a piece with no NUL in it.
    text = "\0".join(_characters())
    pieces = pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str(text)
    return "".join(piece for piece, _ in pieces if "\0" not in piece)


@functools.cache
def _combining_classes() -> list[str]:
    """The marks of each class, lowest first. Normalizing sorts marks by class, and stably."""
    nfd = normalizers.NFD().normalize_str
    marks = "".join(
        character
        for character, parts in zip(_characters(), _decomposed_after(_LAST_MARK), strict=True)
        if parts == character + _LAST_MARK
    )
    classes: list[str] = []
    for mark in nfd(marks):
        if not classes or nfd(mark + classes[-1][0])[0] != mark:
            classes.append("")
        classes[-1] += mark
    return classes


def _decomposed_after(prefix: str) -> list[str]:
    text = prefix + f"\0{prefix}".join(_characters())
    return list(normalizers.NFD().normalize_str(text).split("\0"))


def _code_points(text: str) -> list[int]:
    return list(map(ord, text))
