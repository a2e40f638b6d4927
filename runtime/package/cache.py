"""Where downloaded packages are kept, and on Windows their code. Each is named by its SHA-256."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from aotpack.runtime.errors import PackageError


def cached_path(sha256: str) -> Path:
    return _folder() / f"{sha256}.pkg"


def cached_library(code: bytes) -> Path:
    """Windows loads code only from a file, and cannot delete one that is loaded."""
    path = _folder() / f"{hashlib.sha256(code).hexdigest()}.dll"

    def is_there() -> bool:
        return path.is_file() and path.read_bytes() == code

    if not is_there():
        with incoming_path() as incoming:
            incoming.write_bytes(code)
            with suppress(PermissionError):  # another process has just written and loaded it
                incoming.replace(path)
        if not is_there():
            raise PackageError(f"cannot replace {path}, which is damaged")
    return path.absolute()


@contextmanager
def incoming_path() -> Iterator[Path]:
    """A file that is deleted afterwards, unless it has been renamed into the cache."""
    folder = _folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # A folder, since a temporary file could be read by its owner alone.
        with TemporaryDirectory(suffix=".partial", dir=folder) as own:
            yield Path(own, "package")
    except OSError as error:
        raise PackageError(
            f"cannot keep a package in {folder}: {error.strerror}. XDG_CACHE_HOME moves the cache."
        ) from None


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "aotpack")
