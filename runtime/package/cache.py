"""Where downloaded packages are kept. Each is named by its SHA-256, whatever its URL was."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from aotpack.runtime.errors import PackageError


def cached_path(sha256: str) -> Path:
    return _folder() / f"{sha256}.pkg"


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
