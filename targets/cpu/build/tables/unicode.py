"""Unicode tables for the C library's tokenizer, in the forms of library/tokenizer/unicode.h.

They are found by questioning `tokenizers`. Its regular expressions, its digits and its normalizer
each follow another version of Unicode, and Python's own tables agree with none of them.
"""

import functools
import itertools

import numpy as np
import numpy.typing as npt
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

_LETTER, _NUMBER, _SPACE = 1, 2, 3
_DELIMITER, _UPPER, _LOWER = 4, 4, 8  # each in the tables of another stage
_COMBINING_SHIFT, _START_SHIFT = 3, 11
_HANGUL_SYLLABLES = range(0xAC00, 0xD7A4)  # which decompose by arithmetic
_LAST_MARK = "\u0345"  # alone in the highest combining class
_ITSELF = 0x110000
_SEPARATOR = "\N{SNOWMAN}"  # which no normalizer changes, or makes of another character
_PRIVATE_USE = (range(0xE000, 0xF900), range(0xF0000, 0xFFFFE), range(0x100000, 0x10FFFE))


def class_table(classes: npt.NDArray[np.uint32]) -> bytes:
    """From a class for each code point."""
    starts = np.flatnonzero(np.diff(classes, prepend=-1))
    return bytes((starts << _START_SHIFT | classes[starts]).astype("<u4"))


def _table_of(*members: tuple[int, str]) -> bytes:
    classes = np.zeros(0x110000, np.uint32)
    for bits, characters in members:
        classes[_code_points(characters)] |= bits
    return class_table(classes)


@functools.cache
def word_classes(letters: str, *cases: str) -> bytes:
    """Each is what stands between the brackets of a regular expression. Upper case is first."""
    kinds = [(_LETTER, letters), (_NUMBER, r"\p{N}"), (_SPACE, r"\s")]
    kinds += zip((_UPPER, _LOWER), cases, strict=False)
    return _table_of(*((bits, _matching(members)) for bits, members in kinds))


@functools.cache
def space_classes() -> bytes:
    return _table_of((_SPACE, spaces()))


@functools.cache
def word_edge_classes() -> bytes:
    """Spaces, and as letters those beside which an added token is not a single word."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.add_tokens([AddedToken("\0\0", single_word=True, normalized=False)])
    found = tokenizer.encode("\0\0 ".join([*_characters(), ""])).offsets
    apart = {start // 4 for start, _ in found}
    letters = "".join(x for index, x in enumerate(_characters()) if index not in apart)
    return _table_of((_SPACE, spaces()), (_LETTER, letters))


@functools.cache
def delimiter_classes(delimiters: str) -> bytes:
    return _table_of((_DELIMITER, delimiters))


@functools.cache
def combining_classes() -> bytes:
    ranks = enumerate(_marks_by_class(), start=1)
    return _table_of(*((rank << _COMBINING_SHIFT, marks) for rank, marks in ranks))


@functools.cache
def character_map(name: str, *settings: bool) -> tuple[int, bytes]:
    """The number of runs and the table, for a normalizer that takes each character by itself."""
    normalize = getattr(normalizers, name)(*settings).normalize_str
    asked = "\0" + _characters().replace(_SEPARATOR, "")
    answers = zip(asked, normalize(_SEPARATOR.join(asked)).split(_SEPARATOR), strict=True)
    forms: dict[tuple[int, ...], int] = {(_ITSELF,): 0}
    form_of = np.zeros(0x110000, np.uint32)

    def numbered(character: str, answer: str) -> int:
        form = tuple(_ITSELF if part == character else ord(part) for part in answer)
        return forms.setdefault(form, len(forms))

    for character, answer in answers:
        if answer != character:
            form_of[ord(character)] = numbered(character, answer)
    for points in _PRIVATE_USE:
        form_of[points.start : points.stop] = numbered(chr(points[0]), normalize(chr(points[0])))
    starts, listed = np.flatnonzero(np.diff(form_of, prepend=-1)), list(forms)
    replacements = [listed[number] for number in form_of[starts]]
    places = np.cumsum([2 * len(starts) + 2, *map(len, replacements)])
    runs = np.column_stack([[*starts, 0x110000], places]).ravel()
    return len(starts), np.array([*runs, *itertools.chain(*replacements)], "<u4").tobytes()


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
def _matching(members: str) -> str:
    kept: str = normalizers.Replace(Regex(f"[^{members}]+"), "").normalize_str(_characters())
    return kept


def spaces() -> str:
    return _matching(r"\s")


@functools.cache
def digits() -> str:
    return _isolated_by(pre_tokenizers.Digits(individual_digits=True))


@functools.cache
def punctuation() -> str:
    return _isolated_by(pre_tokenizers.BertPreTokenizer())


def _isolated_by(splitter: pre_tokenizers.PreTokenizer) -> str:
    # Between NULs, only such a character makes a piece with no NUL in it.
    pieces = splitter.pre_tokenize_str("\0".join(["", *_characters(), ""]))
    return "".join(piece for piece, _ in pieces if "\0" not in piece)


def _marks_by_class() -> list[str]:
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
