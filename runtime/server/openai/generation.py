"""What chat and completions share: a request from admission to the last byte."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import ClassVar, TypeVar

from starlette.responses import Response
from starlette.types import Send

from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.outputs.results import CompletionOutput
from aotpack.runtime.server.errors import HttpError, as_http_error
from aotpack.runtime.server.handler import Handler, Json, encode_json, json_response
from aotpack.runtime.server.openai.protocol import GenerationRequest
from aotpack.runtime.server.request_tracker import Choice, GenerationTracker
from aotpack.runtime.server.service import Service

RequestBody = TypeVar("RequestBody", bound=GenerationRequest)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the tokens back
]
_DONE = "data: [DONE]\n\n"


class ReplyWriter:
    """Writes a reply as OpenAI's chat and completions do. Another dialect overrides it."""

    def whole(self, completion: Json) -> Json:
        """It runs off the event loop."""
        return completion

    async def opening(self) -> str:
        return ""

    def chunk(self, chunk: Json) -> str:
        return _event(chunk)

    async def ending(self) -> str:
        return _DONE

    def failure(self, error: HttpError) -> str:
        """It takes the place of the ending."""
        return _event(error.body()) + _DONE


class GenerationHandler(Handler[RequestBody]):
    task = "generate"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, request: RequestBody, prompts: int = 1) -> None:
        super().__init__(service, request)
        self._size = prompts * request.n
        kind = self.chunk_object if request.stream else self.whole_object
        self._head = self.envelope(self.id_prefix, kind)
        self._completion_tokens = 0
        self._has_begun = False
        self._writer: ReplyWriter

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

    async def work(self, send: Send) -> Response | None:
        return await self.generate(ReplyWriter(), send)

    async def generate(self, writer: ReplyWriter, send: Send) -> Response | None:
        self._writer = writer
        with GenerationTracker(self.service.client, self._size, self.request.stream) as tracker:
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
        return json_response(self._writer.whole(self._head | rest | self.extras(choices[0])))

    async def _stream(self, tracker: GenerationTracker, choices: list[Choice], send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        writer, ending = self._writer, ""
        try:
            if opening := await writer.opening():
                await write(opening)
            while outputs := await tracker.read():
                if any(self.is_slow_to_render(choice) for choice, _ in outputs):
                    events = await self.service.run_in_thread(self._render_events, choices, outputs)
                else:
                    events = self._render_events(choices, outputs)
                if events:
                    await write(events)
            if self.request.stream_options.include_usage:
                ending = writer.chunk(self._head | {"choices": [], "usage": self._usage(choices)})
            ending += await writer.ending()
        except Exception as error:
            ending = writer.failure(as_http_error(error))
        await write(ending, more=False)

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
                chunk = {**self._head, "choices": [delta], **usage, **extras}
                events.append(self._writer.chunk(chunk))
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


def _event(data: Json) -> str:
    return f"data: {encode_json(data)}\n\n"


def _extend(whole: CompletionOutput, part: CompletionOutput) -> None:
    whole.text += part.text
    whole.token_ids += part.token_ids
    whole.logprobs += part.logprobs
    whole.top_logprobs += part.top_logprobs
    whole.finish_reason, whole.stop_reason = part.finish_reason, part.stop_reason
