"""Tables for the C library's tokenizer, in the forms of library/tokenizer/tokenizer.h.

A tokenizer with any setting that the library does not follow exactly gets only the reason.
"""

import json
import struct
from collections.abc import Iterable

from tokenizers import Encoding, Tokenizer

from aotpack.targets.cpu.build.tables.stages import (
    Json,
    Kind,
    Stage,
    UnmatchedError,
    integers,
    normalizer_stages,
    pre_tokenizer_stages,
    require,
    steps_of,
)
from aotpack.targets.cpu.build.tables.unicode import space_classes, word_edge_classes
from aotpack.targets.cpu.build.tables.vocabulary import (
    byte_level_stage,
    decoder_sections,
    model_stage,
    token_count,
)
from aotpack.targets.cpu.run.sections import pack_sections

_MAX_STAGES = 32
_PROBES = ("a b", "c d e")


def tokenizer_tables(tokenizer_json: str, placeholders: Iterable[int] = ()) -> bytes:
    """No message may spell a special token, nor one of `placeholders`."""
    try:
        sections = _sections(Tokenizer.from_str(tokenizer_json), placeholders)
        reason = "needs a later library than this"  # only one that knows no stages reads it
    except UnmatchedError as error:
        sections, reason = {}, str(error)
    return pack_sections(sections | {"refusal": f"{reason}\0".encode()})


def _sections(tokenizer: Tokenizer, placeholders: Iterable[int]) -> dict[str, bytes]:
    # Written anew, since `tokenizers` fills in old forms, and rounds scores in a way of its own.
    config = json.loads(tokenizer.to_str())
    model, added = config["model"], config["added_tokens"]
    normalizers = steps_of(config["normalizer"], "normalizers")
    pre_tokenizers = steps_of(config["pre_tokenizer"], "pretokenizers")
    decoders = steps_of(config["decoder"], "decoders")
    if model["type"] != "Unigram":
        require(len(model["vocab"]) == tokenizer.get_vocab_size(False), "gives two tokens one id")
    edges = word_edge_classes() if any(x["single_word"] for x in added) else space_classes()
    stages = [
        Stage(Kind.ADDED_TOKENS, 0, edges),
        *normalizer_stages(normalizers),
        Stage(Kind.ADDED_NORMALIZED_TOKENS, 0, edges),
        *pre_tokenizer_stages(pre_tokenizers, normalizers),
    ]
    if any(step["type"] == "ByteLevel" for step in pre_tokenizers):
        sections = _stages([*stages, byte_level_stage(model, decoders, tokenizer)])
    else:
        sections = _stages([*stages, model_stage(model)]) | decoder_sections(decoders, tokenizer)
    reserved = {*placeholders, *(token["id"] for token in added if token["special"])}
    return {
        **sections,
        **_added_tokens(added, tokenizer),
        "reserved": integers(sorted(reserved)),
        "specials": integers(_skipped(added, tokenizer)),
        **_framing(tokenizer),
    }


def _stages(stages: list[Stage]) -> dict[str, bytes]:
    require(len(stages) <= _MAX_STAGES, f"has over {_MAX_STAGES} stages")
    sections = {"stages": b"".join(struct.pack("<II", x.kind, x.option) for x in stages)}
    for index, stage in enumerate(stages):
        sections |= {f"stage.{index}": stage.table, **stage.sections}
    return sections


def _added_tokens(tokens: list[Json], tokenizer: Tokenizer) -> dict[str, bytes]:
    """Some are sought in the text as it is given, and the others once both are normalized."""
    normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
    sought = {
        (normalize(x["content"]) if x["normalized"] else x["content"], x["normalized"]): x
        for x in tokens
    }
    are_distinct = len(sought) == len(tokens) and all(content for content, _ in sought)
    require(are_distinct, "normalizes an added token into another, or into nothing")
    records = {"added": b"", "added_normalized": b""}
    text = ""
    for content, is_normalized in sorted(sought, key=lambda key: (key[0][0], -len(key[0]))):
        token = sought[content, is_normalized]
        options = token["lstrip"] | token["rstrip"] << 1 | token["single_word"] << 2
        record = struct.pack("<4I", token["id"], len(text), len(content), options)
        records["added_normalized" if is_normalized else "added"] += record
        text += content
    return {**records, "added_text": text.encode("utf-32-le")}


def _skipped(added: list[Json], tokenizer: Tokenizer) -> list[int]:
    """The ids that never reach the decoder. A special token that is normalized may."""
    anchor = tokenizer.encode(_PROBES[0], add_special_tokens=False).ids
    plain = tokenizer.decode(anchor)
    specials = {token["content"] for token in added if token["special"]}  # one may have two ids
    return [
        id
        for id in range(token_count(tokenizer))
        if (token := tokenizer.id_to_token(id)) is None
        or (token in specials and tokenizer.decode([*anchor, id]) == plain)
    ]


def _framing(tokenizer: Tokenizer) -> dict[str, bytes]:
    """What the post-processor puts around one text, and two. The tokenizer is left without one."""
    single, pair = tokenizer.encode(_PROBES[0]), tokenizer.encode(*_PROBES)
    tokenizer.post_processor = None
    texts = [tokenizer.encode(text).ids for text in _PROBES]
    ids = [id for id, _ in _template(single, texts[:1])]
    require(ids and not any(single.type_ids), "has a post-processor that alters the text")
    return {
        "opening": integers(ids[: ids.index(-1)]),
        "closing": integers(ids[ids.index(-1) + 1 :]),
        "pair": integers(value for part in _template(pair, texts) for value in part),
    }


def _template(framed: Encoding, texts: list[list[int]]) -> list[tuple[int, int]]:
    """Ids and their types, with -1 and -2 for the texts. Empty unless each comes once, in order."""
    ids, types, is_added = framed.ids, framed.type_ids, framed.special_tokens_mask
    parts, at, found = [], 0, 0
    while at < len(ids):
        if is_added[at]:
            parts.append((ids[at], types[at]))
            at += 1
            continue
        end = at + len(texts[found]) if found < len(texts) else at
        if len(set(types[at:end])) != 1 or ids[at:end] != texts[found]:
            return []
        found += 1
        parts.append((-found, types[at]))
        at = end
    return parts if found == len(texts) else []
