"""Leaves out the metadata for which Pillow would refuse a valid PNG.

Its limit on inflated metadata is one setting for the whole process, so it is not ours to raise.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress

from PIL.PngImagePlugin import MAX_TEXT_CHUNK

_SIGNATURE_BYTES = 8
_HEAD = struct.Struct(">I4s")
_CHECKSUM = struct.Struct(">I")
_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")
_MAY_HOLD_ORIENTATION = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")
# What stands before the compressed text, in a chunk that has such.
_TEXT_HEADS = {b"zTXt": rb"[^\0]*\0\0", b"iTXt": rb"[^\0]*\0\x01\0[^\0]*\0[^\0]*\0"}


def without_large_metadata(png: bytes) -> bytes:
    """Only the orientation matters here, so all that stays is the start of what may hold it."""
    view, kept, wanted = memoryview(png), bytearray(), set(_MAY_HOLD_ORIENTATION)
    copied = 0
    for kind, start, end in _metadata_chunks(png):
        kept += view[copied:start]
        copied, body = end, png[start + _HEAD.size : end - _CHECKSUM.size]
        if (keyword := body.partition(b"\0")[0]) in wanted:
            wanted.remove(keyword)
            with suppress(zlib.error):
                kept += _chunk(kind, _shortened(kind, body))
    return b"".join([kept, view[copied:]]) if copied else png


def _metadata_chunks(png: bytes) -> Iterator[tuple[bytes, int, int]]:
    start = _SIGNATURE_BYTES
    while start + _HEAD.size <= len(png):
        length, kind = _HEAD.unpack_from(png, start)
        end = start + _HEAD.size + length + _CHECKSUM.size
        if kind in _METADATA:
            yield kind, start, end
        start = end


def _shortened(kind: bytes, body: bytes) -> bytes:
    if kind not in _TEXT_HEADS or not (head := re.match(_TEXT_HEADS[kind], body)):
        return body
    text = zlib.decompressobj().decompress(body[head.end() :], MAX_TEXT_CHUNK - 1)
    return head[0] + zlib.compress(text, 1)


def _chunk(kind: bytes, body: bytes) -> bytes:
    return _HEAD.pack(len(body), kind) + body + _CHECKSUM.pack(zlib.crc32(kind + body))
