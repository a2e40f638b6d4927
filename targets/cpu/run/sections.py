"""The one kind of file that the C library parses, in library/sections.c."""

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


def read_sections(file: bytes | memoryview) -> dict[str, bytes]:
    count = _HEADER.unpack_from(file)[2]
    entries = _ENTRY.iter_unpack(file[_HEADER.size :][: count * _ENTRY.size])
    return {name.rstrip(b"\0").decode(): bytes(file[at : at + size]) for name, at, size in entries}


def c_string(text: str, size: int) -> bytes:
    """`struct` would cut a long one short, and say nothing."""
    if len(encoded := text.encode()) >= size:
        raise ValueError(f"{text!r} does not fit in {size} bytes")
    return encoded.ljust(size, b"\0")
