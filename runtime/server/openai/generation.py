"""The life of a request for completions, from admission to the last byte."""

import asyncio
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any, ClassVar, Generic, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.request import Prompt
from aotpack.runtime.outputs.results import CompletionOutput
from aotpack.runtime.package.tasks import require_task
from aotpack.runtime.params.sampling import SamplingParams
from aotpack.runtime.server.errors import as_http_error
from aotpack.runtime.server.openai.protocol import GenerationRequest
from aotpack.runtime.server.request_tracker import Choice, GenerationTracker
from aotpack.runtime.server.service import Service

Json = dict[str, Any]
RequestBody = TypeVar("RequestBody", bound=GenerationRequest)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the tokens back
]
_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)} - {"structured_outputs"}
# A function in a value stands for its result. So a large reply never exists whole as objects,
# and other threads get their turn while it is encoded.
_encode = json.JSONEncoder(
    separators=(",", ":"), check_circular=False, default=lambda make: make()
).encode


class Handler(Response, ABC):
    """A response that does its own work, so that a client's leaving ends it at any stage."""

    @abstractmethod
    async def work(self, send: Send) -> Response | None:
        """What to send, unless it has been sent."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        leaving = asyncio.create_task(_until_disconnect(receive))
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
            await asyncio.wait([answering])  # the body counts against its budget until then

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self.work(send)
        except Exception as error:
            response = as_http_error(error).response()
        if response:
            await response(scope, receive, send)


class GenerationHandler(Handler, Generic[RequestBody]):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, request: RequestBody, prompts: int = 1) -> None:
        super().__init__()
        service.check_model(request.model)
        require_task(service.frontend.model, "generate")
        self.service = service
        self.request = request
        self._size = prompts * request.n
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": request.model or service.names[0],
        }
        self._completion_tokens = 0
        self._has_begun = False

    @abstractmethod
    async def prepare(self, tracker: GenerationTracker) -> list[Generation]:
        """The engine's requests, in the order of the choices."""

    @abstractmethod
    def whole(self, choice: Choice, output: CompletionOutput) -> Json:
        """An entry of `choices`, from all of a completion."""

    @abstractmethod
    def deltas(self, choice: Choice, output: CompletionOutput) -> Iterable[Json]:
        """Entries of `choices`, one for each chunk, from what a step added."""

    def extras(self, choice: Choice) -> Json:
        """More top-level fields for the whole reply, or for a stream's first chunk."""
        return {}

    def is_slow_to_render(self, choice: Choice) -> bool:
        """Whether its next chunk is too large to be made on the event loop."""
        return False

    def sampling_params(self, **changes: Any) -> SamplingParams:
        given = {name: value for name, value in self.request if name in _SAMPLING_FIELDS}
        given["max_tokens"] = self.request.max_completion_tokens or self.request.max_tokens
        given["stop"] = self.request.stop or ()  # clients send "" for none
        return SamplingParams(**(given | changes))

    def placed(self, prompt: Prompt) -> Prompt:
        return replace(prompt, priority=self.request.priority, cache_salt=self.request.cache_salt)

    async def work(self, send: Send) -> Response | None:
        with self.service.client.tracker(GenerationTracker, self._size, "n") as tracker:
            tracker.stream = self.request.stream
            tracker.start(await tracker.prepared(self.prepare(tracker)))
            choices = list(tracker.choices.values())
            if self.request.stream:
                await self._stream(tracker, choices, send)
                return None
            outputs = await tracker.read()
        return await self.service.run_in_thread(self._render_whole, choices, outputs)

    def _render_whole(
        self, choices: list[Choice], outputs: list[tuple[Choice, CompletionOutput]]
    ) -> Response:
        wholes = [CompletionOutput(index=choice.index) for choice in choices]
        for choice, output in outputs:
            _extend(wholes[choice.index], output)
            self._completion_tokens += len(output.token_ids)
        entries = [self.whole(*pair) for pair in zip(choices, wholes, strict=True)]
        rest = {"choices": entries, "usage": self._usage(choices)}
        return json_response(self._head | rest | self.extras(choices[0]))

    async def _stream(self, tracker: GenerationTracker, choices: list[Choice], send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        ending = ""
        try:
            while outputs := await tracker.read():
                if any(self.is_slow_to_render(choice) for choice, _ in outputs):
                    events = await self.service.run_in_thread(self._render_events, choices, outputs)
                else:
                    events = self._render_events(choices, outputs)
                if events:
                    await write(events)
            if self.request.stream_options.include_usage:
                ending = _event(self._head | {"choices": [], "usage": self._usage(choices)})
        except Exception as error:
            ending = _event(as_http_error(error).body())
        await write(ending + "data: [DONE]\n\n", more=False)

    def _render_events(
        self, choices: list[Choice], outputs: list[tuple[Choice, CompletionOutput]]
    ) -> str:
        options, events = self.request.stream_options, []
        for choice, output in outputs:
            self._completion_tokens += len(output.token_ids)
            usage: Json = {}
            if options.include_usage:
                usage = {"usage": self._usage(choices) if options.continuous_usage_stats else None}
            for delta in self.deltas(choice, output):
                extras = {} if self._has_begun else self.extras(choices[0])
                events.append(_event({**self._head, "choices": [delta], **usage, **extras}))
                self._has_begun = True
        return "".join(events)

    def _usage(self, choices: list[Choice]) -> Json:
        firsts = [choice.generation for choice in choices[:: self.request.n]]
        prompt_tokens = sum(len(each.prompt.token_ids) for each in firsts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(g.cached_tokens or 0 for g in firsts)},
        }


def json_response(body: Json) -> Response:
    return Response(_encode(body), media_type="application/json")


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _event(data: Json) -> str:
    return f"data: {_encode(data)}\n\n"


def _extend(whole: CompletionOutput, part: CompletionOutput) -> None:
    whole.text += part.text
    whole.token_ids += part.token_ids
    whole.logprobs += part.logprobs
    whole.top_logprobs += part.top_logprobs
    whole.finish_reason, whole.stop_reason = part.finish_reason, part.stop_reason
