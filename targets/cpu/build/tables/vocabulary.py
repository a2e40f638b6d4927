"""A tokenizer's model and decoder, in the forms of the library's vocabulary.h and tokenizer.h."""

import struct
from collections.abc import Mapping, Sequence

import numpy as np
from tokenizers import Tokenizer

from aotpack.runtime.outputs.token_bytes import BYTE_OF, INCOMPLETE, TokenNames, plain_anchor
from aotpack.targets.cpu.build.tables.stages import (
    Json,
    Kind,
    Stage,
    UnmatchedError,
    integers,
    require,
)

_ID_BITS, _RANK_BITS = 21, 22
_FROM_BYTES, _WHOLE_WORDS = 1, 2
_UNKNOWN_PENALTY = 10  # below the lowest score of a Unigram model


def token_count(tokenizer: Tokenizer) -> int:
    count: int = max(tokenizer.get_vocab().values()) + 1
    require(count <= 1 << _ID_BITS, "is too large")
    return count


def byte_level_stage(model: Json, decoders: list[Json], tokenizer: Tokenizer) -> Stage:
    """With the decoder's tables too, since a token's spelling is its text."""
    is_plain = model["type"] == "BPE" and [step["type"] for step in decoders] == ["ByteLevel"]
    require(is_plain, "is byte-level only in part")
    vocab = model["vocab"]
    # Without a stand-in, a byte that has no token is dropped.
    has_stand_in = model["unk_token"] is not None or model["byte_fallback"]
    require(not has_stand_in or BYTE_OF.keys() <= vocab.keys(), "has unknown bytes")
    pieces = [_bytes_of(tokenizer.id_to_token(id) or "") for id in range(token_count(tokenizer))]
    whole = vocab if model["ignore_merges"] else {}
    words = {id: token for token, id in whole.items() if BYTE_OF.keys() >= set(token)}
    is_spelled = all(pieces[id] == _bytes_of(token) for id, token in words.items())
    require(is_spelled, "gives two tokens one id")
    alphabet = sorted(BYTE_OF, key=BYTE_OF.__getitem__)
    sections = {
        **_pieces("piece", pieces),
        **_merges(model),
        "byte_tokens": integers(vocab.get(letter, -1) for letter in alphabet),
        "whole_words": integers(sorted(words, key=pieces.__getitem__)),
    }
    return Stage(Kind.BPE_MODEL, _FROM_BYTES | _WHOLE_WORDS, sections=sections)


def _bytes_of(token: str) -> bytes:
    """An added token may be plain text."""
    try:
        return bytes(map(BYTE_OF.__getitem__, token))
    except KeyError:
        return token.encode()


def model_stage(model: Json) -> Stage:
    """For a model whose tokens are whole characters."""
    match model["type"]:
        case "BPE":
            return _bpe(model)
        case "WordPiece":
            return _wordpiece(model)
        case "Unigram":
            return _unigram(model)
    raise UnmatchedError(f"has a {model['type']} model")


def _bpe(model: Json) -> Stage:
    vocab, takes_words = model["vocab"], model["ignore_merges"]
    sections = {
        **_spellings({token: id for token, id in vocab.items() if takes_words or len(token) == 1}),
        **_merges(model),
        **_byte_tokens(model, vocab),
    }
    if model["unk_token"] is not None:
        sections |= _unknown(vocab.get(model["unk_token"]), fuses=model["fuse_unk"])
    return Stage(Kind.BPE_MODEL, _WHOLE_WORDS * takes_words, sections=sections)


def _wordpiece(model: Json) -> Stage:
    vocab, mark = model["vocab"], integers(model["continuing_subword_prefix"].encode())
    sections = (
        _spellings(vocab) | _byte_tokens(model, vocab) | _unknown(vocab.get(model["unk_token"]))
    )
    longest = min(model["max_input_chars_per_word"], 2**32 - 1)
    return Stage(Kind.WORDPIECE_MODEL, longest, mark, sections)


def _unigram(model: Json) -> Stage:
    vocab = {token: id for id, (token, _) in enumerate(model["vocab"])}  # of two alike, the last
    scores = np.array([score for _, score in model["vocab"]], "<f8")
    sections = {
        **_spellings(vocab),
        **_byte_tokens(model, vocab),
        **_unknown(model["unk_id"], scores.min() - _UNKNOWN_PENALTY, fuses=True),
        "scores": scores.tobytes(),
    }
    return Stage(Kind.UNIGRAM_MODEL, sections=sections)


def _unknown(id: int | None, score: float = 0, fuses: bool = False) -> dict[str, bytes]:
    require(id is not None, "has no token for what is unknown")
    return {"unknown": struct.pack("<diI", score, id, fuses)}


def _byte_tokens(model: Json, vocab: Mapping[str, int]) -> dict[str, bytes]:
    known = vocab if model.get("byte_fallback") else {}
    return {"byte_tokens": integers(known.get(f"<0x{byte:02X}>", -1) for byte in range(256))}


def _pieces(name: str, pieces: Sequence[bytes]) -> dict[str, bytes]:
    starts = np.cumsum([0, *map(len, pieces)])
    return {f"{name}s": b"".join(pieces), f"{name}_starts": integers(starts)}


def _spellings(vocab: Mapping[str, int]) -> dict[str, bytes]:
    spellings = [b""] * (max(vocab.values(), default=0) + 1)
    for token, id in vocab.items():
        spellings[id] = token.encode()
    in_order = sorted(vocab.values(), key=spellings.__getitem__)
    return {**_pieces("spelling", spellings), "whole_words": integers(in_order)}


def _merges(model: Json) -> dict[str, bytes]:
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        require(not model[setting], f"sets {setting}")
    vocab, merges = model["vocab"], model["merges"]
    require(len(merges) <= 1 << _RANK_BITS, "is too large")
    keys = [
        (vocab[left] << _ID_BITS | vocab[right]) << _RANK_BITS | rank
        for rank, (left, right) in enumerate(merges)
    ]
    return {
        "merges": np.sort(np.array(keys, "<u8")).tobytes(),
        "merged": integers(vocab[left + right] for left, right in merges),
    }


def decoder_sections(decoders: list[Json], tokenizer: Tokenizer) -> dict[str, bytes]:
    """What each token adds to a text, as the Python runtime finds it, and what it does if first."""
    _check_decoders(decoders)
    require(tokenizer.decode(plain_anchor(tokenizer)), "cannot spell a plain word")
    ids, bytes_of = range(token_count(tokenizer)), TokenNames(tokenizer).bytes_of
    pieces = list(map(bytes_of, ids))
    firsts = {
        id: text.encode()
        for id in ids
        if INCOMPLETE not in (text := tokenizer.decode([id], skip_special_tokens=False))
        or INCOMPLETE.encode() in pieces[id]
    }
    drops_space = any(pieces[id] == b" " + first for id, first in firsts.items())
    dropped = b" " if drops_space else b""
    forms = {id: first for id, first in firsts.items() if first != pieces[id].removeprefix(dropped)}
    return {
        **_pieces("piece", [*pieces, *forms.values()]),
        "first_forms": integers(forms),
        "drops_first_space": dropped,
    }


def _check_decoders(decoders: list[Json]) -> None:
    """A token's text may depend only on whether it is the first."""
    is_fused = False
    for step in decoders:
        match step:
            case {"type": "Fuse"}:
                is_fused = True
            case {"type": "WordPiece" | "Metaspace"} if len(decoders) == 1:
                pass
            case {"type": "ByteFallback"} if not is_fused:
                pass
            case {"type": "Replace", "pattern": {"String": mark}} if len(mark) == 1:
                pass
            case {"type": "Strip", "start": 0 | 1, "stop": 0} if is_fused and step is decoders[-1]:
                pass
            case _:
                raise UnmatchedError(f"decodes by {step['type']} in a way of its own")
