"""A package's bytes: shared with its file and watched for changes, or a private copy."""

import io
import mmap
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable
from typing import IO, Any

from aotpack.runtime.errors import PackageError
from aotpack.runtime.host import anonymous_memory, usable_memory

# A file's times change when a write begins, and its bytes some time after.
_SETTLING_SECONDS = 1


class SharedMapping:
    """Processes share its pages, and a write to the file shows in them."""

    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._known_stamp = _stamp(os.fstat(self._descriptor))
        self.bytes = memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))

    def has_changed(self, is_whole: Callable[[], bool]) -> bool:
        """A rename, a chmod or a touch changes only the file's times, so `is_whole` decides."""
        status = os.fstat(self._descriptor)
        if _stamp(status) == self._known_stamp:
            return False
        times = status.st_ctime, status.st_mtime  # on Windows, the first is when it was created
        has_settled = all(abs(time.time() - each) > _SETTLING_SECONDS for each in times)
        # Reading past the file's end would kill the process.
        if status.st_size < len(self.bytes) or not is_whole():
            return True
        if has_settled:
            self._known_stamp = _stamp(status)
        return False


class MemoryFile(io.RawIOBase):
    """Reads a view as a file. `io.BytesIO` would copy all of it."""

    def __init__(self, view: memoryview) -> None:
        self._view, self._position = view, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._view))[whence]
        if position < 0:
            raise OSError("an offset lies before the file's start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        part = self._view[self._position :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)


def private_copy(file: IO[bytes], name: str) -> memoryview:
    """In memory, unless it is so large that the system must be free to page it out."""
    try:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if not size:  # which cannot be mapped
            return memoryview(b"")
        if size <= usable_memory() // 2:
            copy = anonymous_memory(size)
            shutil.copyfileobj(file, copy)
        else:
            with tempfile.TemporaryFile() as unnamed:
                shutil.copyfileobj(file, unnamed)
                unnamed.flush()
                copy = mmap.mmap(unnamed.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise PackageError(
            f"cannot make a private copy of {name}: {error.strerror}. One that is over "
            "half of the memory needs room in the temporary folder (TMPDIR)."
        ) from None
    return memoryview(copy).toreadonly()


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
