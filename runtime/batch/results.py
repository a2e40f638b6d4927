"""The file of results, which is all that a batch needs in order to resume.

Each line starts with an id, which is a digest of the job and of one input. So a line says both
which input is done and whether the file is this job's.
"""

import codecs
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from aotpack.runtime.batch.ledger import Ledger
from aotpack.runtime.errors import OptionError
from aotpack.runtime.server.handler import Json

_ID_PREFIX = "batch_req_"  # as OpenAI's
_ID = re.compile(_ID_PREFIX + "[0-9a-f]{32}")
_LINE_START = f'{{"id": "{_ID_PREFIX}'.encode()
_FIRST_BYTES = 4096  # of a line, which are enough to tell a file of another kind


def result_id(job: bytes, identity: bytes) -> str:
    digest = hashlib.sha256(job)
    digest.update(identity)
    return _ID_PREFIX + digest.hexdigest()[:32]


class Results:
    def __init__(self, file: BinaryIO, failed: int = 0) -> None:
        self._file = file
        self.failed = failed  # in earlier runs

    def write(self, result_id: str, fields: Json) -> None:
        """In ASCII, so that no name or answer can steer a terminal."""
        self._file.write(json.dumps({"id": result_id} | fields).encode() + b"\n")
        self._file.flush()


@contextmanager
def open_results(path: Path | None, ledger: Ledger) -> Iterator[Results]:
    """Takes from the ledger what the file has already. With no path, it is standard output."""
    if path is None:
        yield Results(sys.stdout.buffer)
    elif path.exists() and not path.is_file():  # a pipe or a device, which cannot be read back
        with path.open("ab") as stream:
            yield Results(stream)
    else:
        with path.open("a+b") as file:
            try:
                _lock(file)
            except (BlockingIOError, PermissionError):
                raise OptionError(f"another batch is writing to {path}") from None
            yield Results(file, _resume(file, ledger))
            os.fsync(file.fileno())


def _lock(file: BinaryIO) -> None:
    """Until the file is closed, or the process dies."""
    if sys.platform == "win32":
        import msvcrt

        file.seek(1 << 40)  # a lock keeps readers out too, so it is on a byte that none will read
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _resume(file: BinaryIO, ledger: Ledger) -> int:
    """Returns how many failed. The file changes only after all of it is known to be this job's."""
    failed, end, line = 0, 0, b"\n"
    file.seek(0)
    for number, line in enumerate(_lines(file), 1):
        record = _record(line)
        if record and ledger.take(record["id"]):
            failed += record.get("error") is not None
        elif not record and _is_torn(line):
            file.truncate(end)
            return failed
        elif line.strip():
            raise _not_ours(file.name, number, is_a_result=bool(record))
        end += len(line)
    if not line.endswith(b"\n"):
        file.write(b"\n")
    return failed


def _lines(file: BinaryIO) -> Iterator[bytes]:
    while line := file.readline(_FIRST_BYTES):
        is_longer = not line.endswith(b"\n") and _ID_PREFIX.encode() in line
        yield line + file.readline() if is_longer else line


def _record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line.removeprefix(codecs.BOM_UTF8))
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and _ID.fullmatch(str(record.get("id"))) else None


def _is_torn(line: bytes) -> bool:
    return not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)])


def _not_ours(name: str, number: int, is_a_result: bool) -> OptionError:
    if not is_a_result:
        return OptionError(f"line {number} of {name} is not a batch's result; choose another file")
    return OptionError(
        f"line {number} of {name} is not a result of this batch: the package, a flag or its input "
        "has changed, or it is there twice. Choose another file, or delete that line."
    )
