"""Writes a package, so that its name only ever holds a whole one."""

import json
import os
import secrets
import struct
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import xxhash

from aotpack.builder.errors import BuildError
from aotpack.runtime.package.manifest import MANIFEST, Manifest, Member
from aotpack.runtime.package.reader import LOCAL_HEADER, Package

ALIGNMENT = 16384  # the largest page among the hosts
_PADDING_FIELD = struct.Struct("<HH")
_PADDING_ID = 0xD935  # the extra field that Android's zipalign uses
_ZIP64_FIELD_BYTES = 20


class PackageWriter:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self.members: dict[str, Member] = {}
        self._file = file
        self._name = name

    def add(self, name: str, content: bytes | Iterable[bytes | memoryview]) -> None:
        digest = xxhash.xxh3_128()
        with self._member(name) as member:
            size = 0
            for chunk in [content] if isinstance(content, bytes) else content:
                size += member.write(chunk)
                digest.update(chunk)
        self.members[name] = {"size": size, "xxh3": digest.hexdigest()}

    def add_json(self, name: str, content: Any) -> None:
        self.add(name, json.dumps(content, separators=(",", ":")).encode())

    def preview(self, manifest: Manifest) -> Package:
        """The members so far, as the runtime will see them."""
        return Package(self._file, self._name, manifest)

    def add_manifest(self, manifest: Manifest) -> None:
        with self._member(MANIFEST) as member:
            member.write(json.dumps(manifest).encode())

    @contextmanager
    def _member(self, name: str) -> Iterator[IO[bytes]]:
        with _blaming(self._name), zipfile.ZipFile(self._file, "a") as archive:
            entry = zipfile.ZipInfo(name)  # dated 1980, so that builds repeat
            entry.create_system, entry.external_attr = 3, 0o100644 << 16
            header = LOCAL_HEADER.size + len(name.encode()) + _ZIP64_FIELD_BYTES
            padding = -(archive.start_dir + header + _PADDING_FIELD.size) % ALIGNMENT
            entry.extra = _PADDING_FIELD.pack(_PADDING_ID, padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as member:
                yield member
            entry.extra = b""  # the central directory needs no padding


@contextmanager
def writing(path: Path) -> Iterator[PackageWriter]:
    """Replaces `path` if the block ends well, and otherwise leaves nothing behind."""
    temporary = path.parent / f"aotpack-{secrets.token_hex(4)}.partial"
    with _blaming(path):
        if path.is_dir():
            raise BuildError(f"cannot write {path}: it is a folder")
        if path.exists() and not path.is_file():
            raise BuildError(f"cannot write {path}: it is not a regular file")
        path.parent.mkdir(parents=True, exist_ok=True)
        file = temporary.open("x+b")
    try:
        yield PackageWriter(file, str(path))
        with _blaming(path):
            file.flush()
            os.fsync(file.fileno())
            temporary.replace(path)
    finally:
        for clean_up in (file.close, temporary.unlink):
            with suppress(OSError):
                clean_up()


@contextmanager
def _blaming(package: str | Path) -> Iterator[None]:
    """Only for the writing itself: transformers raises OSError for faults in a checkpoint."""
    try:
        yield
    except OSError as error:
        raise BuildError(f"cannot write {package}: {error}") from None
