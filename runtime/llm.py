"""The Python API."""

import os
import weakref
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from queue import SimpleQueue
from typing import Any, Self, Unpack, cast

from aotpack.runtime.engine.request import Prompt, Request
from aotpack.runtime.errors import AotpackError, RequestError
from aotpack.runtime.frontend import Frontend
from aotpack.runtime.options import EngineKeywords, EngineOptions
from aotpack.runtime.outputs import CompletionOutput, RequestOutput, Stats
from aotpack.runtime.package import Package
from aotpack.runtime.sampling_params import SamplingParams
from aotpack.runtime.targets import Array
from aotpack.runtime.text.messages import Message

TextOrIds = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A running package. Calls from several threads are batched together."""

    def __init__(
        self, path: str | os.PathLike[str] | Package, **options: Unpack[EngineKeywords]
    ) -> None:
        package = path if isinstance(path, Package) else Package.open(path)
        self._frontend = Frontend(package, EngineOptions(**options))
        self._close = weakref.finalize(self, self._frontend.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Fails any open request, and releases the threads and the memory."""
        self._close()

    @property
    def device(self) -> str:
        return self._frontend.engine.executor.device

    @property
    def has_chat_template(self) -> bool:
        return self._frontend.prompts.can_chat

    @property
    def max_model_len(self) -> int:
        return self._frontend.engine.max_model_len

    def generate(
        self,
        prompts: TextOrIds | Sequence[TextOrIds],
        params: Params = None,
        *,
        priority: int | Sequence[int] = 0,
        cache_salt: str = "",
    ) -> list[RequestOutput]:
        """Continues one prompt or several, with no chat template."""
        is_one = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
        several = cast(Sequence[TextOrIds], [prompts] if is_one else prompts)
        made = [self._frontend.prompts.from_text(prompt) for prompt in several]
        return self._complete(made, params, priority, cache_salt)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, int] | None = None,
        priority: int | Sequence[int] = 0,
        cache_salt: str = "",
    ) -> list[RequestOutput]:
        """Answers one conversation or several."""
        is_several = isinstance(messages, list) and messages and isinstance(messages[0], list)
        several = cast(Sequence[Sequence[Message]], messages if is_several else [messages])
        made = [
            self._frontend.prompts.from_messages(one, chat_template_kwargs, mm_processor_kwargs)
            for one in several
        ]
        return self._complete(made, params, priority, cache_salt)

    def stream(
        self,
        prompt: TextOrIds | Sequence[Message],
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, int] | None = None,
        priority: int = 0,
        cache_salt: str = "",
    ) -> Generator[CompletionOutput, None, None]:
        """Yields what each step adds to a prompt or a conversation. Closing it aborts."""
        prompts = self._frontend.prompts
        if len(prompt) and isinstance(prompt[0], Mapping):
            messages = cast(list[Message], prompt)
            made = prompts.from_messages(messages, chat_template_kwargs, mm_processor_kwargs)
        else:
            made = prompts.from_text(cast(TextOrIds, prompt))
        events: SimpleQueue[Any] = SimpleQueue()
        requests = self._frontend.generations(
            _placed(made, priority, cache_salt), params or SamplingParams(), events.put, stream=True
        )
        return self._stream(requests, events)

    def logits(self, prompt: TextOrIds) -> Array:
        """The float32 logits after each token, as [tokens, vocab]."""
        events: SimpleQueue[Any] = SimpleQueue()
        request = self._frontend.evaluation(self._frontend.prompts.from_text(prompt), events.put)
        return cast(Array, self._gather([request], events)[0])

    def stats(self) -> Stats:
        self._frontend.thread.wait_for_posts()
        return self._frontend.engine.stats()

    def _complete(
        self, prompts: list[Prompt], params: Params, priority: int | Sequence[int], salt: str
    ) -> list[RequestOutput]:
        events: SimpleQueue[Any] = SimpleQueue()
        groups = [
            self._frontend.generations(_placed(prompt, rank, salt), each, events.put, stream=False)
            for prompt, each, rank in zip(
                prompts,
                _one_each(SamplingParams() if params is None else params, len(prompts), "params"),
                _one_each(priority, len(prompts), "priority"),
                strict=True,
            )
        ]
        outputs = dict(self._gather([request for group in groups for request in group], events))
        return [group[0].result([outputs[request] for request in group]) for group in groups]

    def _gather(self, requests: Sequence[Request], events: SimpleQueue[Any]) -> list[Any]:
        try:
            self._frontend.thread.submit(requests)
            return [_next_event(events) for _ in requests]
        finally:
            self._frontend.thread.abort(requests)

    def _stream(
        self, requests: Sequence[Request], events: SimpleQueue[Any]
    ) -> Generator[CompletionOutput, None, None]:
        try:
            self._frontend.thread.submit(requests)
            unfinished = len(requests)
            while unfinished:
                _, output = _next_event(events)
                unfinished -= output.finish_reason is not None
                yield output
        finally:
            self._frontend.thread.abort(requests)


def _next_event(events: SimpleQueue[Any]) -> Any:
    event = events.get()
    if isinstance(event, AotpackError):
        raise event
    return event


def _one_each(value: Any, count: int, name: str) -> Sequence[Any]:
    values = value if isinstance(value, Sequence) else [value] * count
    if len(values) != count:
        raise RequestError(f"there are {count} prompts and {len(values)} values of {name}", name)
    return values


def _placed(prompt: Prompt, priority: int, cache_salt: str) -> Prompt:
    if not isinstance(priority, Integral):
        raise RequestError(f"priority must be an integer, not {priority!r}", "priority")
    if not isinstance(cache_salt, str):
        raise RequestError(f"cache_salt must be a string, not {cache_salt!r}", "cache_salt")
    return replace(prompt, priority=priority, cache_salt=cache_salt)
