"""Steps an engine on a thread of its own, for callers on any other."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np

from aotpack.runtime.engine.core import Engine
from aotpack.runtime.engine.request import Request
from aotpack.runtime.errors import EngineError

logger = logging.getLogger("aotpack")


class EngineThread:
    def __init__(self, make_engine: Callable[[], Engine]) -> None:
        """The engine is made there too, since a device may keep what it prepares for one thread."""
        self.failure: EngineError | None = None  # set for good once the thread stops
        self._inbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        # Reentrant, because the garbage collector may abort a dropped stream during a post.
        self._posting = threading.RLock()
        made: Future[Engine] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(make_engine, made), name="aotpack-engine", daemon=True
        )
        self._process = os.getpid()
        self._thread.start()
        try:
            made.result()
        except BaseException:
            self.close()
            raise

    def submit(self, requests: Sequence[Request]) -> None:
        """The requests arrive together. Each one's listener is then told when it ends."""
        if failure := self._post(lambda: self.engine.add(requests)):
            raise EngineError(str(failure))

    def abort(self, requests: Sequence[Request]) -> None:
        """Drops any that are unfinished, before the next step."""
        if not all(request.finished for request in requests):
            self._post(lambda: self.engine.abort(requests))

    @contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[None]:
        """However the block is left, the engine drops them."""
        try:
            self.submit(requests)
            yield
        finally:
            self.abort(requests)

    def wait_for_posts(self) -> None:
        """Returns once everything submitted or aborted so far has reached the engine."""
        if threading.current_thread() is not self._thread:
            reached = threading.Event()
            self.after_posts(reached.set)
            reached.wait()

    def after_posts(self, callback: Callable[[], object]) -> None:
        """Calls it on the engine's thread, or at once if that has stopped."""
        if self._post(callback):
            callback()

    def close(self) -> None:
        self._post(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, command: Callable[[], object] | None) -> EngineError | None:
        if os.getpid() != self._process:
            return EngineError("the engine's threads do not survive fork(); open the package anew")
        with self._posting:
            if not self.failure:
                self._inbox.put(command)
            return self.failure

    def _run(self, make_engine: Callable[[], Engine], made: Future[Engine]) -> None:
        try:
            self.engine = make_engine()
        except BaseException as error:
            made.set_exception(error)
            return
        made.set_result(self.engine)
        failure = EngineError("the engine is closed")
        try:
            with np.errstate(all="ignore"):  # a NaN fails its request, and needs no warning
                self._serve()
        except BaseException as error:
            logger.exception("The engine stopped.")
            failure = EngineError(f"the engine stopped: {type(error).__name__}: {error}")
        with self._posting:
            self.failure = failure
        self._shut_down(failure)

    def _serve(self) -> None:
        while True:
            if self.engine.requests and self._inbox.empty():
                self.engine.step()
            elif command := self._inbox.get():
                command()
            else:
                return

    def _shut_down(self, failure: EngineError) -> None:
        while not self._inbox.empty():
            if command := self._inbox.get():
                command()
        for request in list(self.engine.requests):
            request.fail(failure)
        self.engine.requests.clear()
        self.engine.close()
