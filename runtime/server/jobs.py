"""Carries requests to the engine's thread, and their results back to the event loop."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.request import Request
from aotpack.runtime.engine.thread import EngineThread
from aotpack.runtime.errors import AotpackError
from aotpack.runtime.outputs import CompletionOutput
from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.metrics import Metrics

_LONGEST_READ = 128  # outputs. A reader that has fallen behind takes turns with the others.

Kind = TypeVar("Kind", bound="Job")


@dataclass
class Choice:
    """One completion of one prompt, as far as the event loop has heard."""

    index: int
    generation: Generation
    tokens: int = 0
    first_at: float = 0
    last_at: float = 0


class Dispatcher:
    """Admits jobs while there is room, and hands each the engine's events."""

    def __init__(self, thread: EngineThread, metrics: Metrics, capacity: int) -> None:
        self.thread = thread
        self.metrics = metrics
        self._capacity = capacity
        self.load = 0  # sequences that are being prepared, waiting or running
        self._jobs: set[Job] = set()
        self._loop = asyncio.get_running_loop()
        self._mail: deque[tuple[Job, Any, float]] = deque()
        self._is_due = False

    @contextmanager
    def job(self, kind: type[Kind], size: int, field: str) -> Iterator[Kind]:
        """Room for `size` sequences. However the block is left, the engine drops them."""
        if self.thread.failure:
            raise HttpError(503, str(self.thread.failure))
        limit = f"{self._capacity} sequences (--max-num-seqs plus --max-num-queued-reqs)"
        if size > self._capacity:
            raise HttpError(400, f"the request has {size} sequences; the limit is {limit}", field)
        if self.load + size > self._capacity:
            raise HttpError(429, f"the queue is full, at {limit}; try again", code="queue_full")
        job = kind(self, size)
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


class Job(ABC):
    """One HTTP request's sequences."""

    def __init__(self, dispatcher: Dispatcher, size: int) -> None:
        self._dispatcher = dispatcher
        self._requests: Sequence[Request] = ()
        self._arrived = self._queued = time.monotonic()
        self._unfinished = size
        dispatcher.load += size
        self._error: Exception | None = None
        self._has_news = asyncio.Event()

    def listener(self, event: Any) -> None:
        self._dispatcher.post(self, event)

    def start(self, requests: Sequence[Any]) -> None:
        if self._error:
            raise self._error
        self._requests, self._queued = requests, time.monotonic()
        self._dispatcher.thread.submit(requests)

    def hear(self, event: Any, when: float) -> None:
        if isinstance(event, AotpackError):
            self.fail(event)
        elif self._unfinished:
            request, output = event
            self._take(request, output, when)

    def fail(self, error: Exception) -> None:
        if self._unfinished:
            self._error = error
            self.close("error")
            self._has_news.set()

    def close(self, reason: str) -> None:
        self._dispatcher.thread.abort(self._requests)
        self._release(self._unfinished, reason)
        self._requests = ()  # each refers back to this job, and the collector may be long in coming

    @abstractmethod
    def _take(self, request: Any, output: Any, when: float) -> None: ...

    def _finish(self, request: Request, reason: str, first_at: float, last_at: float) -> None:
        """The times are those of its first output and of its last."""
        metrics = self._dispatcher.metrics
        metrics.latency.observe(last_at - self._arrived)
        metrics.queue_time.observe(request.admitted_at - self._queued)
        metrics.inference_time.observe(last_at - request.admitted_at)
        metrics.prefill_time.observe(first_at - request.admitted_at)
        metrics.decode_time.observe(last_at - first_at)
        metrics.prompt_tokens.observe(len(request.prompt.token_ids))
        self._release(1, reason)
        if not self._unfinished:
            self._has_news.set()

    def _release(self, count: int, reason: str) -> None:
        self._unfinished -= count
        self._dispatcher.load -= count
        if self._requests:
            self._dispatcher.metrics.ended[reason].inc(count)


class PoolingJob(Job):
    async def wait(self) -> None:
        await self._has_news.wait()
        if self._error:
            raise self._error

    def _take(self, request: Request, output: Any, when: float) -> None:
        self._finish(request, "stop", when, when)


class CompletionJob(Job):
    """Output waits here, so a slow reader stalls nobody."""

    def __init__(self, dispatcher: Dispatcher, size: int) -> None:
        super().__init__(dispatcher, size)
        self.stream = False
        self.choices: dict[Generation, Choice] = {}
        self._unread: list[tuple[Choice, CompletionOutput]] = []

    def start(self, requests: Sequence[Generation]) -> None:
        self.choices = {each: Choice(index, each) for index, each in enumerate(requests)}
        super().start(requests)

    async def read(self) -> list[tuple[Choice, CompletionOutput]]:
        """What is new, or nothing at the end. Without streaming, it all comes at once."""
        while self._unfinished and not (self.stream and self._unread):
            self._has_news.clear()
            await self._has_news.wait()
        if self._error and not (self.stream and self._unread):
            raise self._error
        count = _LONGEST_READ if self.stream else len(self._unread)
        unread, self._unread = self._unread[:count], self._unread[count:]
        if self._unread:
            await asyncio.sleep(0)
        return unread

    def close(self, reason: str) -> None:
        super().close(reason)
        self.choices = {}

    def _take(self, request: Generation, output: CompletionOutput, when: float) -> None:
        choice = self.choices[request]
        self._measure(choice, output, when)
        self._unread.append((choice, output))
        if output.finish_reason:
            self._finish(request, output.finish_reason, choice.first_at, when)
        if not self._unfinished:
            longest = max(each.tokens for each in self.choices.values())
            self._dispatcher.metrics.longest_output.observe(longest)
        if self.stream:
            self._has_news.set()

    def _measure(self, choice: Choice, output: CompletionOutput, when: float) -> None:
        metrics = self._dispatcher.metrics
        if not choice.first_at:
            choice.first_at = when
            metrics.first_token.observe(when - self._arrived)
        else:
            metrics.inter_token.observe(when - choice.last_at)
        choice.last_at = when
        choice.tokens += len(output.token_ids)
        if output.finish_reason:
            metrics.output_tokens.observe(choice.tokens)
            if choice.tokens > 1:
                metrics.time_per_token.observe((when - choice.first_at) / (choice.tokens - 1))
