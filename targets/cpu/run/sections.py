"""Writes the one kind of file that the C library parses. library/sections.c reads it."""

import struct
from collections.abc import Mapping

import xxhash

VERSION = 1
_HEADER = struct.Struct("<8sIIQ")  # magic, version, count, XXH64 of all that follows
_ENTRY = struct.Struct("<24sQQ")  # name, offset, bytes
_ALIGNMENT = 8


def pack_sections(sections: Mapping[str, bytes]) -> bytes:
    start = _HEADER.size + len(sections) * _ENTRY.size
    entries, contents = bytearray(), bytearray()
    for name, content in sections.items():
        entries += _ENTRY.pack(c_string(name, 24), start + len(contents), len(content))
        contents += content + bytes(-len(content) % _ALIGNMENT)
    body = bytes(entries + contents)
    return _HEADER.pack(b"aotpack", VERSION, len(sections), xxhash.xxh64_intdigest(body)) + body


def c_string(text: str, size: int) -> bytes:
    """`struct` would cut a long one short, and say nothing."""
    if len(encoded := text.encode()) >= size:
        raise ValueError(f"{text!r} does not fit in {size} bytes")
    return encoded.ljust(size, b"\0")
