"""Gets a file's bytes from where a request points, if it may point there."""

import base64
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote_to_bytes, urlsplit

from aotpack.runtime.errors import OptionError
from aotpack.runtime.inputs.images.errors import MediaError
from aotpack.runtime.sizes import format_size

MAX_BYTES = 64 << 20
MAX_STREAMED_BYTES = 16 << 30  # of a video that is read from its file
# Unquoting makes an object of each escape, so it goes by runs. None ends inside an escape.
_RUNS = re.compile(r".{1,65536}[^%]{0,2}", re.DOTALL)


class MediaPolicy:
    def __init__(self, domains: Sequence[str], folder: str | os.PathLike[str] | None) -> None:
        listed = domains if isinstance(domains, str) else ",".join(domains)
        self._domains = {host.strip("[]").lower() for host in re.findall(r"[^\s,]+", listed)}
        if wrong := [host for host in self._domains if "/" in host or host.count(":") == 1]:
            raise OptionError(f"--allowed-media-domains takes bare host names, not {wrong[0]}")
        self._folder = Path(folder).resolve() if folder else None
        if self._folder and not self._folder.is_dir():
            raise OptionError(f"--allowed-local-media-path {folder} is not a folder")

    def read(self, source: object) -> bytes:
        """A string is a client's URL. Bytes and paths can only come from the program itself."""
        if path := self._local_path(source):
            with _file_errors(), _open_file(path, MAX_BYTES) as file:
                return _within_limit(file.read())
        if isinstance(source, bytes | bytearray):
            return _within_limit(bytes(source))
        if not isinstance(source, str):
            raise MediaError("it has no URL. In Python, give a file as a Path or as bytes.")
        if (scheme := _scheme(source)) == "data":
            return _within_limit(_decode_data_url(source))
        if scheme in ("http", "https"):
            from aotpack.runtime.inputs.images.fetch import fetch  # ssl is slow to import

            return _within_limit(fetch(source, self._domains, MAX_BYTES + 1))
        raise MediaError(
            "it is not a data:, http:, https: or file: URL. In Python, give a file as a Path."
        )

    def opener(self, source: object) -> tuple[Callable[[], BinaryIO], int]:
        """What opens it, and how many bytes that holds in memory. A file stays on its disk."""
        if path := self._local_path(source):
            return partial(_open_file, path, MAX_STREAMED_BYTES), 0
        data = self.read(source)
        return partial(BytesIO, data), len(data)

    def _local_path(self, source: object) -> Path | None:
        if isinstance(source, str) and _scheme(source) == "file":
            return self._allowed_file(source)
        return Path(source) if isinstance(source, os.PathLike) else None

    def _allowed_file(self, url: str) -> Path:
        if not self._folder:
            raise MediaError("file: URLs are read only under --allowed-local-media-path")
        from urllib.request import url2pathname  # ssl is slow to import

        try:
            parts = urlsplit(url)
            path = Path(url2pathname(parts.path))
            # On Windows, resolving another drive's path could call the host that it names.
            if path.drive.lower() == self._folder.drive.lower():
                path = path.resolve()
        except (ValueError, RuntimeError, OSError):
            raise MediaError("it is not a valid file: URL") from None
        if parts.netloc not in ("", "localhost") or not path.is_relative_to(self._folder):
            raise MediaError("the file is outside --allowed-local-media-path")
        return path


def _scheme(url: str) -> str:
    return url[:8].partition(":")[0].lower()


def _decode_data_url(url: str) -> bytes:
    """The MIME type is ignored: clients often get it wrong, and the bytes say what they are."""
    header, comma, payload = url.partition(",")
    if not comma:
        raise MediaError("its data: URL has no comma")
    try:
        data = b"".join(unquote_to_bytes(run[0]) for run in _RUNS.finditer(payload))
        if not header.lower().rstrip().endswith(";base64"):
            return data
        digits = data.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise MediaError("its data: URL is not valid base64") from None


def _open_file(path: Path, limit: int) -> BinaryIO:
    with _file_errors():
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise MediaError("it is not a regular file")
        _check_size(status.st_size, limit)
        return path.open("rb")


@contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MediaError(f"cannot read it: {error.strerror}") from None
    except ValueError:
        raise MediaError("it is not a valid path") from None


def _within_limit(data: bytes) -> bytes:
    _check_size(len(data), MAX_BYTES)
    return data


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise MediaError(f"it is larger than the limit of {format_size(limit)}")
