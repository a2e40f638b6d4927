"""Carries requests to the engine's thread, and their tokens back to the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.thread import EngineThread
from aotpack.runtime.errors import AotpackError
from aotpack.runtime.outputs import CompletionOutput
from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.metrics import Metrics

_LONGEST_READ = 128  # outputs. A reader that has fallen behind takes turns with the others.


@dataclass
class Choice:
    """One completion of one prompt, as far as the event loop has heard."""

    index: int
    generation: Generation
    tokens: int = 0
    first_at: float | None = None
    last_at: float = 0


class Dispatcher:
    """Admits jobs while there is room, and hands each the engine's events."""

    def __init__(self, thread: EngineThread, metrics: Metrics, capacity: int) -> None:
        self.thread = thread
        self.metrics = metrics
        self._capacity = capacity
        self.load = 0  # completions that are being prepared, waiting or running
        self._jobs: set[Job] = set()
        self._loop = asyncio.get_running_loop()
        self._mail: deque[tuple[Job, Any, float]] = deque()
        self._is_due = False

    @contextmanager
    def job(self, size: int, *, stream: bool) -> Iterator["Job"]:
        """Room for `size` completions. However the block is left, the engine drops them."""
        if self.thread.failure:
            raise HttpError(503, str(self.thread.failure))
        limit = f"{self._capacity} completions (--max-num-seqs plus --max-num-queued-reqs)"
        if size > self._capacity:
            raise HttpError(400, f"prompts times n is {size}, and the limit is {limit}", "n")
        if self.load + size > self._capacity:
            raise HttpError(429, f"the queue is full, at {limit}; try again", code="queue_full")
        job = Job(self, size, stream)
        self._jobs.add(job)
        try:
            yield job
        finally:
            self._jobs.remove(job)
            job.close("abort")

    def fail_all(self, error: HttpError) -> None:
        for job in self._jobs:
            job.fail(error)

    def post(self, job: "Job", event: Any) -> None:
        """Runs on the engine's thread. The loop is woken once for all that has piled up."""
        self._mail.append((job, event, time.monotonic()))
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_due = False
        for _ in range(len(self._mail)):
            job, event, when = self._mail.popleft()
            job.hear(event, when)


class Job:
    """One HTTP request's completions. Their output waits here, so a slow reader stalls nobody."""

    def __init__(self, dispatcher: Dispatcher, size: int, stream: bool) -> None:
        self.choices: dict[Generation, Choice] = {}
        self._dispatcher = dispatcher
        self._stream = stream
        self._arrived = time.monotonic()
        self._unfinished = size
        dispatcher.load += size
        self._unread: list[tuple[Choice, CompletionOutput]] = []
        self._error: Exception | None = None
        self._has_news = asyncio.Event()

    def listener(self, event: Any) -> None:
        self._dispatcher.post(self, event)

    def start(self, generations: Sequence[Generation]) -> None:
        if self._error:
            raise self._error
        self.choices = {each: Choice(index, each) for index, each in enumerate(generations)}
        self._dispatcher.thread.submit(generations)

    async def read(self) -> list[tuple[Choice, CompletionOutput]]:
        """What is new, or nothing at the end. Without streaming, it all comes at once."""
        while self._unfinished and not (self._stream and self._unread):
            self._has_news.clear()
            await self._has_news.wait()
        if self._error and not (self._stream and self._unread):
            raise self._error
        count = _LONGEST_READ if self._stream else len(self._unread)
        unread, self._unread = self._unread[:count], self._unread[count:]
        if self._unread:
            await asyncio.sleep(0)
        return unread

    def hear(self, event: Any, when: float) -> None:
        if not self._unfinished:
            return
        if isinstance(event, AotpackError):
            self.fail(event)
            return
        generation, output = event
        choice = self.choices[generation]
        self._measure(choice, output, when)
        self._unread.append((choice, output))
        if output.finish_reason:
            self._release(1, output.finish_reason)
        if self._stream or not self._unfinished:
            self._has_news.set()

    def fail(self, error: Exception) -> None:
        if self._unfinished:
            self._error = error
            self.close("error")
            self._has_news.set()

    def close(self, reason: str) -> None:
        self._dispatcher.thread.abort(list(self.choices))
        self._release(self._unfinished, reason)
        self.choices = {}  # each refers back to this job, and the collector may be long in coming

    def _release(self, count: int, reason: str) -> None:
        self._unfinished -= count
        self._dispatcher.load -= count
        if self.choices:
            self._dispatcher.metrics.ended[reason].inc(count)

    def _measure(self, choice: Choice, output: CompletionOutput, when: float) -> None:
        metrics = self._dispatcher.metrics
        if choice.first_at is None:
            choice.first_at = when
            metrics.first_token.observe(when - self._arrived)
        else:
            metrics.inter_token.observe(when - choice.last_at)
        choice.last_at = when
        choice.tokens += len(output.token_ids)
        if output.finish_reason:
            metrics.latency.observe(when - self._arrived)
            metrics.decode_time.observe(when - choice.first_at)
            metrics.prompt_tokens.observe(len(choice.generation.prompt.token_ids))
            metrics.output_tokens.observe(choice.tokens)
            if choice.tokens > 1:
                metrics.time_per_token.observe((when - choice.first_at) / (choice.tokens - 1))
