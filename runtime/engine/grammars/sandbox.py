"""Keeps a grammar from crashing the process, with a sandbox and a deep stack. llguidance recurses
once for each rule in a chain, with no limit, and takes minutes over some short grammars."""

import json
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from aotpack.runtime.engine.grammars import sandbox_worker
from aotpack.runtime.engine.grammars.sources import Source
from aotpack.runtime.errors import EngineError

_TIMEOUT = 60  # seconds, however busy the machine
_LEAST_STACK = 16 << 20
_STACK_PER_CHARACTER = 4096  # the densest chains that we know take about 1,200 bytes
_PAGE = 1 << 16  # a multiple of every system's
_WINDOWS_CRASH = 0xC0000000  # the least exit status of one; elsewhere a crash's is negative

Result = TypeVar("Result")
_sizing = threading.Lock()


def error_in_sandbox(sources: Sequence[Source], outline: tuple[int, list[str]]) -> str | None:
    """What is wrong with the grammar, if anything. `outline` is (vocab size, added tokens)."""
    try:
        ended = subprocess.run(
            [sys.executable, "-P", sandbox_worker.__file__],
            input=json.dumps({"sources": sources, "vocabulary": outline}).encode(),
            capture_output=True,
            timeout=_TIMEOUT,
            # So that Ctrl-C is not taken for the grammar's fault.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise EngineError(f"cannot check the grammar: {error}") from None
    if 0 < ended.returncode < _WINDOWS_CRASH:
        raise EngineError(f"cannot check the grammar: {ended.stderr.decode()[-200:]}")
    if ended.returncode or not ended.stdout:
        limits = f"{sandbox_worker.CPU_SECONDS} seconds and {sandbox_worker.MEMORY_BYTES >> 20} MB"
        return f"it is too deep, or too complex to compile in {limits}"
    problem: str | None = json.loads(ended.stdout)
    return problem


def on_deep_stack(work: Callable[[], Result], characters: int) -> Result:
    """Runs it on a stack that no grammar of this size can fill. Untouched pages cost nothing."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="aotpack-grammar", daemon=True)
    size = _LEAST_STACK + characters * _STACK_PER_CHARACTER // _PAGE * _PAGE
    with _sizing:  # the size is one setting for the whole process
        try:
            usual = threading.stack_size(size)
        except ValueError:  # on Windows, from 256 MB
            raise EngineError(
                "cannot compile the grammar: it is too long for this system"
            ) from None
        try:
            thread.start()
        except RuntimeError as error:
            raise EngineError(f"cannot compile the grammar: {error}") from None
        finally:
            threading.stack_size(usual)
    thread.join()
    return outcome.result()
