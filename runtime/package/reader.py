"""Reads a package: an uncompressed ZIP file whose members are used in place."""

import hashlib
import json
import os
import struct
import sys
import zipfile
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self, cast

import xxhash

from aotpack.runtime.errors import OptionError, PackageError
from aotpack.runtime.package.cache import cached_path, incoming_path
from aotpack.runtime.package.locations import Location, remote_file
from aotpack.runtime.package.manifest import FORMAT_VERSION, MANIFEST, Manifest
from aotpack.runtime.package.mappings import MemoryFile, SharedMapping, private_copy
from aotpack.runtime.package.trust import expected_digest

if TYPE_CHECKING:
    from aotpack.runtime.package.hub_client import Watcher

# A ZIP local header, of which only the lengths of the name and the extra field matter here.
LOCAL_HEADER = struct.Struct("<26xHH")
# What zipfile, struct and json raise on corrupt bytes.
_PARSE_ERRORS = (zipfile.BadZipFile, struct.error, ValueError, EOFError, RuntimeError, OSError)


class _WrongDigestError(PackageError):
    pass


class Package:
    """A mapped package. The mapping lasts as long as this object or a view of a member."""

    def __init__(
        self,
        file: IO[bytes],
        name: str,
        manifest: Manifest | None = None,
        *,
        private: bool = False,
        sha256: str | None = None,
        public_key: Location | None = None,
    ) -> None:
        """`manifest` stands in for the one that the builder has yet to append.

        `public_key` is the one that was found to have signed `sha256`.
        """
        self.name = name
        # How it was opened. A package that runs beside it is held to the same.
        self.is_private, self.is_pinned, self.public_key = private, sha256 is not None, public_key
        self._shared: SharedMapping | None = None
        try:
            # Only a copy is sure to be the same when it is hashed, parsed and run.
            if is_copied := private or sha256 is not None:
                self._bytes = private_copy(file, name)
                file = cast(IO[bytes], MemoryFile(self._bytes))
            if sha256 is not None and sha256 != self.sha256:
                raise _WrongDigestError(
                    f"{name} is not the file that was pinned or signed: its SHA-256 is "
                    f"{self.sha256}, not {sha256}"
                )
            with zipfile.ZipFile(file) as archive:
                self.manifest = manifest or self._read_manifest(archive)
                if not is_copied:
                    self._shared = SharedMapping(file)
                    self._bytes = self._shared.bytes
                self._spans = {entry.filename: self._locate(entry) for entry in archive.infolist()}
        except _PARSE_ERRORS as error:
            file.seek(0)
            if file.read(2) != b"PK":
                raise PackageError(f"{name} is not an aotpack package") from None
            message = f"{name} is truncated or damaged ({error}). Copy or build it again."
            raise PackageError(message) from None

    @classmethod
    def open(
        cls,
        path: Location,
        *,
        private: bool = False,
        sha256: str | None = None,
        public_key: Location | None = None,
        signature: Location | None = None,
        only_to_inspect: bool = False,
        watcher: "Watcher | None" = None,
    ) -> Self:
        """Reads the manifest, from a path or a URL. It runs no code from the file.

        A `private` package is a copy, which nothing that later happens to the file can reach.
        So is one that is held to `sha256` or to a signature, as a URL's must be unless it is
        `only_to_inspect`. `watcher` follows a download.
        """
        remote = remote_file(path)
        digest = expected_digest(remote or path, sha256, public_key, signature)
        name = str(remote or path)
        read = partial(cls._read, name=name, private=private, sha256=digest, public_key=public_key)
        if not remote:
            return read(path)
        if not digest and not only_to_inspect:
            raise OptionError(
                f"{remote} holds native code, so it needs --sha256 with the digest that its author "
                "gave you, or --public-key to check its signature"
            )
        if digest and os.path.exists(cached_path(digest)):  # noqa: PTH110 - this one never raises
            with suppress(_WrongDigestError):  # a copy that has been damaged is fetched again
                return read(cached_path(digest))
        from aotpack.runtime.package.download import download  # the hub's client is slow to import

        with incoming_path() as incoming:
            download(remote, incoming, watcher)
            # Windows cannot rename a file that is mapped.
            package = read(incoming, private=private or sys.platform == "win32")
            incoming.replace(cached_path(package.sha256))
        return package

    @classmethod
    def _read(cls, path: Location, name: str, **keywords: Any) -> Self:
        try:
            with Path(path).open("rb") as file:
                return cls(file, name, **keywords)
        except OSError as error:
            raise PackageError(f"cannot read {path}: {error.strerror}") from None

    @cached_property
    def sha256(self) -> str:
        """Of the whole file, which is read the first time that this is asked for."""
        return hashlib.sha256(self._bytes).hexdigest()

    @property
    def size(self) -> int:
        return len(self._bytes)

    def __contains__(self, member: str) -> bool:
        return member in self.manifest["members"]

    def view(self, member: str) -> memoryview:
        if member not in self or member not in self._spans:
            raise self._damaged(f"{member} is missing")
        return self._bytes[self._spans[member]]

    def text(self, member: str) -> str:
        return str(self.view(member), "utf-8")

    def json(self, member: str) -> Any:
        return json.loads(self.text(member))

    def check_members(self) -> None:
        if member := self._damaged_member():
            raise self._damaged(f"the checksum of {member} is wrong")

    def check_unchanged(self) -> None:
        """Quick, unless something has been done to the file."""
        if self._shared and self._shared.has_changed(is_whole=lambda: not self._damaged_member()):
            raise PackageError(
                f"{self.name} was overwritten while it was open. Open it again. To replace an "
                "open package safely, rename the new file over it."
            )

    def _damaged_member(self) -> str | None:
        for member, expected in self.manifest["members"].items():
            if xxhash.xxh3_128_hexdigest(self.view(member)) != expected["xxh3"]:
                return member
        return None

    def _damaged(self, reason: str) -> PackageError:
        return PackageError(f"{self.name} is damaged: {reason}. Copy or build it again.")

    def _read_manifest(self, archive: zipfile.ZipFile) -> Manifest:
        manifest = json.loads(archive.read(MANIFEST)) if MANIFEST in archive.namelist() else None
        version = manifest.get("format_version") if isinstance(manifest, dict) else None
        if not isinstance(manifest, dict) or not isinstance(version, int):
            raise PackageError(f"{self.name} is not an aotpack package: it has no valid {MANIFEST}")
        if version > FORMAT_VERSION:
            raise PackageError(
                f"{self.name} has format version {version}, and this runtime reads up to version "
                f"{FORMAT_VERSION}. Upgrade aotpack, or build the package again with this one."
            )
        if missing := Manifest.__required_keys__ - manifest.keys():
            raise self._damaged(f"{MANIFEST} lacks {', '.join(sorted(missing))}")
        return cast(Manifest, manifest)

    def _locate(self, entry: zipfile.ZipInfo) -> slice:
        if entry.compress_type != zipfile.ZIP_STORED and entry.filename != MANIFEST:
            raise self._damaged(f"{entry.filename} has been compressed")
        lengths = LOCAL_HEADER.unpack_from(self._bytes, entry.header_offset)
        start = entry.header_offset + LOCAL_HEADER.size + sum(lengths)
        return slice(start, start + entry.file_size)
