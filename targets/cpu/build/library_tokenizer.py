"""Tables for the C library's byte-level BPE, in the forms of library/tokenizer.h.

A tokenizer with any setting that the library does not follow exactly gets only the reason.
"""

import json
import struct
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from aotpack.runtime.outputs.token_bytes import BYTE_OF
from aotpack.targets.cpu.build.library_unicode import character_classes, normalization
from aotpack.targets.cpu.run.sections import pack_sections

Json = Mapping[str, Any]

_ID_BITS, _RANK_BITS = 21, 22


class Splitting(NamedTuple):
    """How text is cut into words."""

    digits_apart: bool = False
    longest_number: int = 0  # 0 for ByteLevel's own pattern, which has no limit
    letters: str = r"\p{L}"


def _pattern(word: str, letters: str, number: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{word}+|{number}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_PATTERNS = {
    _pattern(r"\p{L}", r"\p{L}", r"\p{N}"): Splitting(longest_number=1),
    _pattern(r"\p{L}", r"\p{L}", r"\p{N}{1,3}"): Splitting(longest_number=3),
    _pattern(r"[\p{L}\p{M}]", r"\p{L}\p{M}", r"\p{N}"): Splitting(False, 1, r"\p{L}\p{M}"),
}


class _UnmatchedError(Exception):
    pass


def tokenizer_tables(tokenizer_json: str, placeholders: Iterable[int] = ()) -> bytes:
    """No message may spell a special token, nor one of `placeholders`."""
    try:
        return pack_sections(
            _sections(tokenizer_json) | {"placeholders": _integers(sorted(placeholders))}
        )
    except _UnmatchedError as reason:
        return pack_sections({"refusal": f"{reason}\0".encode()})


def _sections(tokenizer_json: str) -> dict[str, bytes]:
    config = json.loads(tokenizer_json)
    model = config["model"]
    _check_model(model, config["decoder"])
    normalizes, splitting = _is_nfc(config["normalizer"]), _splitting(config["pre_tokenizer"])
    tokenizer = Tokenizer.from_str(tokenizer_json)
    count = max(tokenizer.get_vocab().values()) + 1
    _require(count <= 1 << _ID_BITS and len(model["merges"]) <= 1 << _RANK_BITS, "is too large")
    pieces = [_bytes_of(tokenizer.id_to_token(id) or "") for id in range(count)]
    alphabet = sorted(BYTE_OF, key=BYTE_OF.__getitem__)
    return {
        "settings": struct.pack("<3I", normalizes, *splitting[:2]),
        "classes": character_classes(splitting.letters, normalizes),
        **(normalization() if normalizes else {}),
        "pieces": b"".join(pieces),
        "piece_starts": _integers(np.cumsum([0, *map(len, pieces)])),
        "byte_tokens": _integers(model["vocab"].get(letter, -1) for letter in alphabet),
        **_merges(model),
        "whole_words": _whole_words(model, pieces),
        **_added_tokens(config["added_tokens"], tokenizer),
        **_framing(tokenizer),
    }


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise _UnmatchedError(otherwise)


def _check_model(model: Json, decoder: Json | None) -> None:
    is_byte_level = decoder and decoder["type"] == "ByteLevel"
    _require(model["type"] == "BPE" and is_byte_level, "is not a byte-level BPE")
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        _require(not model[setting], f"sets {setting}")
    # Without a stand-in, a byte that has no token is dropped.
    has_stand_in = model["unk_token"] is not None or model["byte_fallback"]
    _require(not has_stand_in or BYTE_OF.keys() <= model["vocab"].keys(), "has unknown bytes")
    _require(len(set(model["vocab"].values())) == len(model["vocab"]), "gives two tokens one id")


def _steps(stage: Json | None, key: str) -> list[Json]:
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    return [step for inner in stage[key] for step in _steps(inner, key)]


def _is_nfc(normalizer: Json | None) -> bool:
    types = [step["type"] for step in _steps(normalizer, "normalizers")]
    _require(types in ([], ["NFC"]), f"normalizes by {', '.join(types)}")
    return bool(types)


def _splitting(pre_tokenizer: Json | None) -> Splitting:
    match _steps(pre_tokenizer, "pretokenizers"):
        case [*before, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}] if (
            before in ([], [{"type": "Digits", "individual_digits": True}])
        ):
            return Splitting(digits_apart=bool(before))
        case [
            {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ] if regex in _PATTERNS:
            return _PATTERNS[regex]
    raise _UnmatchedError("splits words in a way of its own")


def _bytes_of(token: str) -> bytes:
    """An added token may be plain text."""
    try:
        return bytes(map(BYTE_OF.__getitem__, token))
    except KeyError:
        return token.encode()


def _merges(model: Json) -> dict[str, bytes]:
    vocab, merges = model["vocab"], model["merges"]
    keys = [
        (vocab[left] << _ID_BITS | vocab[right]) << _RANK_BITS | rank
        for rank, (left, right) in enumerate(merges)
    ]
    return {
        "merges": np.sort(np.array(keys, "<u8")).tobytes(),
        "merged": _integers(vocab[left + right] for left, right in merges),
    }


def _whole_words(model: Json, pieces: list[bytes]) -> bytes:
    """With `ignore_merges`, a word that is in the vocabulary is taken as it is."""
    vocab = model["vocab"] if model["ignore_merges"] else {}
    words = {id: token for token, id in vocab.items() if BYTE_OF.keys() >= set(token)}
    is_spelled = all(pieces[id] == _bytes_of(token) for id, token in words.items())
    _require(is_spelled, "gives two tokens one id")
    return _integers(sorted(words, key=pieces.__getitem__))


def _added_tokens(tokens: list[Json], tokenizer: Tokenizer) -> dict[str, bytes]:
    """Some are sought in the text as it is given, and the others once it is normalized."""
    normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
    records = {"added": b"", "added_normalized": b""}
    text = ""
    for token in sorted(tokens, key=lambda token: (token["content"][0], -len(token["content"]))):
        content, is_normalized = token["content"], token["normalized"]
        for setting in ("single_word", "rstrip"):
            _require(not token[setting], f"has an added token with {setting}")
        _require(not is_normalized or normalize(content) == content, "normalizes an added token")
        record = struct.pack("<4I", token["id"], len(text), len(content), token["lstrip"])
        records["added_normalized" if is_normalized else "added"] += record
        text += content
    specials = sorted(token["id"] for token in tokens if token["special"])
    return {**records, "added_text": text.encode("utf-32-le"), "specials": _integers(specials)}


def _framing(tokenizer: Tokenizer) -> dict[str, bytes]:
    """What the post-processor puts around a text. The tokenizer is left without one."""
    framed = tokenizer.encode("a b")
    tokenizer.post_processor = None
    plain = tokenizer.encode("a b")
    own = [index for index, added in enumerate(framed.special_tokens_mask) if not added]
    is_framing = own and framed.ids[own[0] : own[-1] + 1] == plain.ids
    _require(is_framing, "has a post-processor that alters the text")
    return {
        "opening": _integers(framed.ids[: own[0]]),
        "closing": _integers(framed.ids[own[-1] + 1 :]),
    }


def _integers(values: Iterable[int]) -> bytes:
    return np.fromiter(values, "<i4").tobytes()
