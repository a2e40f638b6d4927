"""Tracks one HTTP request's sequences through the engine, on the event loop."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.request import Request
from aotpack.runtime.errors import AotpackError, EngineError
from aotpack.runtime.outputs.results import CompletionOutput
from aotpack.runtime.server.engine_client import EngineClient

_LONGEST_READ = 128  # outputs. A reader that has fallen behind takes turns with the others.
_TEXTS_AT_ONCE = 256  # of one request to pool, in the engine

T = TypeVar("T")


@dataclass
class Choice:
    """One completion of one prompt, as the event loop has seen it so far."""

    index: int
    generation: Generation
    tokens: int = 0
    first_at: float = 0
    last_at: float = 0


class RequestTracker(ABC):
    """A context manager. However its block is left, the engine drops the sequences."""

    def __init__(self, client: EngineClient, size: int, room: int, field: str) -> None:
        """The engine has at most `room` of the `size` sequences at a time."""
        client.admit(size, room, field)
        self.held = ExitStack()  # its prompts' memory, until the engine is done with them
        self._client = client
        self._requests: Sequence[Request] = ()
        self._submitted = 0
        self._arrived = self._queued = time.monotonic()
        self._unfinished, self._room = size, room
        self._preparing: asyncio.Task[Any] | None = None
        self._error: Exception | None = None
        self._updated = asyncio.Event()

    def __enter__(self) -> Self:
        self._client.failure_callbacks.add(self.fail)
        return self

    def __exit__(self, *exception: object) -> None:
        self._client.failure_callbacks.remove(self.fail)
        self.close("abort")
        if self._submitted:  # a step that is under way may still be reading the prompts
            self._client.after_step(self.held.close)
        else:
            self.held.close()

    def listener(self, event: Any) -> None:
        self._client.post(self._receive, event)

    async def prepared(self, preparation: Awaitable[T]) -> T:
        """A failure, as at shutdown, cancels the preparation too."""
        self._preparing = asyncio.current_task()
        try:
            return await preparation
        except asyncio.CancelledError:
            if not self._error:
                raise
            raise self._error from None
        finally:
            self._preparing = None

    def start(self, requests: Sequence[Any]) -> None:
        if self._error:
            raise self._error
        self._requests, self._queued = requests, time.monotonic()
        self._submit(self._room)

    def _receive(self, event: Any, when: float) -> None:
        if not self._unfinished:
            return
        if isinstance(event, EngineError):
            self._client.count_failure(event)
        if isinstance(event, AotpackError):
            self.fail(event)
        else:
            request, output = event
            self._on_output(request, output, when)

    def fail(self, error: Exception) -> None:
        if self._unfinished:
            self._error = error
            self.close("error")
            self._updated.set()
            if self._preparing:
                self._preparing.cancel()

    def close(self, reason: str) -> None:
        self._client.thread.abort(self._requests)
        self._release(self._unfinished, reason)
        self._requests = ()  # breaks a reference cycle, which would wait for the collector

    def _submit(self, count: int) -> None:
        if some := self._requests[self._submitted : self._submitted + count]:
            self._submitted += len(some)
            self._client.thread.submit(some)

    @abstractmethod
    def _on_output(self, request: Any, output: Any, when: float) -> None: ...

    def _finish(self, request: Request, reason: str, first_at: float, last_at: float) -> None:
        """The times are those of its first output and of its last."""
        metrics = self._client.metrics
        metrics.latency.observe(last_at - self._arrived)
        metrics.queue_time.observe(request.admitted_at - self._queued)
        metrics.inference_time.observe(last_at - request.admitted_at)
        metrics.prefill_time.observe(first_at - request.admitted_at)
        metrics.decode_time.observe(last_at - first_at)
        metrics.prompt_tokens.observe(len(request.prompt.token_ids))
        self._release(1, reason)
        if not self._unfinished:
            self._client.failures = 0
            self.held.close()  # a slow reader must not keep it from others
            self._updated.set()

    def _release(self, count: int, reason: str) -> None:
        self._unfinished -= count
        freed = max(self._room - self._unfinished, 0)
        self._room -= freed
        self._client.load -= freed
        if self._requests:
            self._client.metrics.ended[reason].inc(count)


class PoolingTracker(RequestTracker):
    """Its texts go in as others come out, so it may have more than the queue holds."""

    def __init__(self, client: EngineClient, size: int, field: str) -> None:
        room = min(size, client.capacity, max(_TEXTS_AT_ONCE, client.capacity // 4))
        super().__init__(client, size, room, field)

    async def wait(self) -> None:
        await self._updated.wait()
        if self._error:
            raise self._error

    def _on_output(self, request: Request, output: Any, when: float) -> None:
        self._finish(request, "stop", when, when)
        try:
            self._submit(1)
        except EngineError as error:
            self.fail(error)


class GenerationTracker(RequestTracker):
    """Output waits here, so a slow reader stalls nobody."""

    def __init__(self, client: EngineClient, size: int, stream: bool) -> None:
        super().__init__(client, size, size, "n")
        self._stream = stream
        self.choices: dict[Generation, Choice] = {}
        self._unread: list[tuple[Choice, CompletionOutput]] = []

    def start(self, requests: Sequence[Generation]) -> None:
        self.choices = {each: Choice(index, each) for index, each in enumerate(requests)}
        super().start(requests)

    async def read(self) -> list[tuple[Choice, CompletionOutput]]:
        """What is new, or nothing at the end. Without streaming, it all comes at once."""
        while self._unfinished and not (self._stream and self._unread):
            self._updated.clear()
            await self._updated.wait()
        if self._error and not (self._stream and self._unread):
            raise self._error
        count = _LONGEST_READ if self._stream else len(self._unread)
        unread, self._unread = self._unread[:count], self._unread[count:]
        if self._unread:
            await asyncio.sleep(0)
        return unread

    def close(self, reason: str) -> None:
        super().close(reason)
        self.choices = {}

    def _on_output(self, request: Generation, output: CompletionOutput, when: float) -> None:
        choice = self.choices[request]
        self._measure(choice, output, when)
        self._unread.append((choice, output))
        if output.finish_reason:
            self._finish(request, output.finish_reason, choice.first_at, when)
        if not self._unfinished:
            longest = max(each.tokens for each in self.choices.values())
            self._client.metrics.longest_output.observe(longest)
        if self._stream:
            self._updated.set()

    def _measure(self, choice: Choice, output: CompletionOutput, when: float) -> None:
        metrics = self._client.metrics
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
