"""Carries requests to the engine's thread, and their results back to the event loop."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from aotpack.runtime.engine.thread import EngineThread
from aotpack.runtime.errors import EngineError
from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.metrics import Metrics
from aotpack.runtime.server.request_tracker import RequestTracker

FAILURES_IN_A_ROW = 5  # more than one bad request makes, as OpenAI's client tries it three times

Kind = TypeVar("Kind", bound=RequestTracker)

logger = logging.getLogger("aotpack")


class EngineClient:
    """Admits jobs while there is room, and hands each the engine's events."""

    def __init__(self, thread: EngineThread, metrics: Metrics, capacity: int) -> None:
        self.thread = thread
        self.metrics = metrics
        self.capacity = capacity
        self.load = 0  # sequences that are being prepared, waiting or running
        self._jobs: set[RequestTracker] = set()
        self._loop = asyncio.get_running_loop()
        self._mail: deque[tuple[RequestTracker, Any, float]] = deque()
        self._is_due = False
        self.failures = 0  # jobs that the engine has failed since one succeeded

    @property
    def health_error(self) -> str | None:
        """Why the server should be restarted, if it should."""
        if self.thread.failure:
            return str(self.thread.failure)
        if self.failures >= FAILURES_IN_A_ROW:
            return f"the engine has failed the last {self.failures} requests"
        return None

    @contextmanager
    def tracker(self, kind: type[Kind], size: int, field: str) -> Iterator[Kind]:
        """Room for `size` sequences. However the block is left, the engine drops them."""
        if self.thread.failure:
            raise HttpError(503, str(self.thread.failure))
        limit = f"{self.capacity} sequences (--max-num-seqs plus --max-num-queued-reqs)"
        room = kind.room_for(size, self.capacity)
        if room > self.capacity:
            raise HttpError(400, f"the request has {size} sequences; the limit is {limit}", field)
        if self.load + room > self.capacity:
            raise HttpError(429, f"the queue is full, at {limit}; try again", code="queue_full")
        tracker = kind(self, size, room)
        self._jobs.add(tracker)
        try:
            yield tracker
        finally:
            self._jobs.remove(tracker)
            tracker.close("abort")
            tracker.let_go()

    def after_step(self, callback: Callable[[], None]) -> None:
        """Calls it on the loop, once the engine has dropped all that has been aborted."""

        def hand_over() -> None:
            self._loop.call_soon_threadsafe(callback)

        self.thread.after_posts(hand_over)

    def count_failure(self, error: EngineError) -> None:
        self.failures += 1
        if self.failures == FAILURES_IN_A_ROW:
            logger.error("/health now fails, as %s. The last: %s", self.health_error, error)

    def fail_all(self, error: HttpError) -> None:
        for tracker in self._jobs:
            tracker.fail(error)

    def post(self, tracker: RequestTracker, event: Any) -> None:
        """Runs on the engine's thread. The loop is woken once for all that has piled up."""
        self._mail.append((tracker, event, time.monotonic()))
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_due = False
        for _ in range(len(self._mail)):
            tracker, event, when = self._mail.popleft()
            tracker.hear(event, when)
