"""Carries requests to the engine's thread, and their results back to the event loop."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from aotpack.runtime.engine.thread import EngineThread
from aotpack.runtime.errors import EngineError
from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.metrics import Metrics

FAILURES_IN_A_ROW = 5  # more than one bad request makes, as OpenAI's client tries it three times

Receiver = Callable[[Any, float], None]  # takes an event, and the time at which it happened

logger = logging.getLogger("aotpack")


class EngineClient:
    """Admits HTTP requests while there is room, and delivers the engine's events to them."""

    def __init__(self, thread: EngineThread, metrics: Metrics, capacity: int) -> None:
        self.thread = thread
        self.metrics = metrics
        self.capacity = capacity
        self.load = 0  # sequences that are being prepared, waiting or running
        self.failure_callbacks: set[Callable[[Exception], None]] = set()  # of the open requests
        self._loop = asyncio.get_running_loop()
        self._events: deque[tuple[Receiver, Any, float]] = deque()
        self._wake_is_pending = False
        self.failures = 0  # requests that the engine has failed since one succeeded

    @property
    def health_error(self) -> str | None:
        """Why the server should be restarted, if it should."""
        if self.thread.failure:
            return str(self.thread.failure)
        if self.failures >= FAILURES_IN_A_ROW:
            return f"the engine has failed the last {self.failures} requests"
        return None

    def admit(self, size: int, room: int, field: str) -> None:
        """Reserves `room` in the queue for a request of `size` sequences."""
        if self.thread.failure:
            raise HttpError(503, str(self.thread.failure))
        limit = f"{self.capacity} sequences (--max-num-seqs plus --max-num-queued-reqs)"
        if room > self.capacity:
            raise HttpError(400, f"the request has {size} sequences; the limit is {limit}", field)
        if self.load + room > self.capacity:
            raise HttpError(429, f"the queue is full, at {limit}; try again", code="queue_full")
        self.load += room

    def after_step(self, callback: Callable[[], None]) -> None:
        """Calls it on the loop, once the engine has dropped all that has been aborted."""
        self.thread.after_posts(lambda: self._loop.call_soon_threadsafe(callback))

    def count_failure(self, error: EngineError) -> None:
        self.failures += 1
        if self.failures == FAILURES_IN_A_ROW:
            logger.error("/health now fails, as %s. The last: %s", self.health_error, error)

    def fail_all(self, error: HttpError) -> None:
        for fail in self.failure_callbacks:
            fail(error)

    def post(self, receiver: Receiver, event: Any) -> None:
        """Runs on the engine's thread. The loop is woken once for all that has piled up."""
        self._events.append((receiver, event, time.monotonic()))
        if not self._wake_is_pending:
            self._wake_is_pending = True
            self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._wake_is_pending = False
        for _ in range(len(self._events)):
            receiver, event, when = self._events.popleft()
            receiver(event, when)
