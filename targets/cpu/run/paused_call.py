"""A native call that stops part-way, and goes on later."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from aotpack.runtime.targets import Array
from aotpack.targets.cpu.run import native


class PausedCall:
    """A thread holds the call's stack. It runs only while `resume` waits, never beside a step."""

    def __init__(self, call: Callable[[object], list[Array]]) -> None:
        """`call` takes the function that native code calls in order to pause."""
        self._grants: SimpleQueue[int] = SimpleQueue()  # nanoseconds, or 0 to stop
        self._results: SimpleQueue[list[Array] | BaseException | None] = SimpleQueue()
        self._has_started = False
        self._thread = threading.Thread(
            target=self._run, args=(call,), name="aotpack-tower", daemon=True
        )

    def resume(self, seconds: float) -> list[Array] | None:
        self._grants.put(max(1, int(seconds * 1e9)))
        if not self._thread.ident:
            self._thread.start()
        if (result := self._results.get()) is None:
            return None
        self._thread.join()
        if isinstance(result, BaseException):
            raise result
        return result

    def cancel(self) -> None:
        if self._thread.is_alive():
            self._grants.put(0)
            self._thread.join()
            self._results.get()  # the error's traceback would keep the workspace alive

    def _run(self, call: Callable[[object], list[Array]]) -> None:
        try:
            self._results.put(call(native.Pause(self._pause)))
        except BaseException as error:
            self._results.put(error)

    def _pause(self) -> int:
        if self._has_started:
            self._results.put(None)
        self._has_started = True
        return self._grants.get()
