"""The Python API, for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, Self, Unpack

from aotpack.runtime.api import prepare
from aotpack.runtime.api.frontend import Frontend
from aotpack.runtime.api.llm import BaseLLM
from aotpack.runtime.api.prepare import (
    Call,
    ChatKeywords,
    Contents,
    Conversations,
    EmbeddingKeywords,
    Params,
    PoolingInputs,
    PoolingKeywords,
    Prompts,
    Result,
    SchedulingKeywords,
    TextOrIds,
    ToolKeywords,
)
from aotpack.runtime.errors import AotpackError
from aotpack.runtime.inputs.messages import Message
from aotpack.runtime.outputs.results import CompletionOutput, RequestOutput, Stats
from aotpack.runtime.params.sampling import SamplingParams
from aotpack.runtime.targets import Array

P = ParamSpec("P")


class AsyncLLM(BaseLLM):
    """`LLM`, with methods to await. Cancelling one aborts its requests.

    Prompts are made on the loop's default executor, and no thread waits for an answer.
    """

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    async def generate(
        self, prompts: Prompts, params: Params = None, **keywords: Unpack[SchedulingKeywords]
    ) -> list[RequestOutput]:
        return await self._run(prepare.generate, prompts, params, **keywords)

    async def chat(
        self, messages: Conversations, params: Params = None, **keywords: Unpack[ToolKeywords]
    ) -> list[RequestOutput]:
        return await self._run(prepare.chat, messages, params, **keywords)

    async def stream(
        self,
        prompt: TextOrIds | Sequence[Message],
        params: SamplingParams | None = None,
        **keywords: Unpack[ChatKeywords],
    ) -> AsyncGenerator[CompletionOutput, None]:
        frontend, events = self._frontend, asyncio.Queue[Any]()
        listener = _from_any_thread(events.put_nowait)
        requests = await asyncio.to_thread(
            prepare.stream, frontend, prompt, params, listener, **keywords
        )
        with frontend.thread.running(requests):
            unfinished = len(requests)
            while unfinished:
                if isinstance(event := await events.get(), AotpackError):
                    raise event
                _, output = event
                unfinished -= output.finish_reason is not None
                yield output

    async def embed(self, prompts: PoolingInputs, **keywords: Unpack[EmbeddingKeywords]) -> Array:
        return await self._run(prepare.pool, "embed", prompts, **keywords)

    async def classify(self, prompts: PoolingInputs, **keywords: Unpack[PoolingKeywords]) -> Array:
        return await self._run(prepare.pool, "classify", prompts, **keywords)

    async def score(
        self,
        queries: Contents,
        documents: Contents,
        **keywords: Unpack[PoolingKeywords],
    ) -> Array:
        return await self._run(prepare.score, queries, documents, **keywords)

    async def logits(self, prompt: TextOrIds) -> Array:
        return await self._run(prepare.logits, prompt)

    async def stats(self) -> Stats:
        return await asyncio.to_thread(self._stats)

    async def _run(
        self,
        make: Callable[Concatenate[Frontend, P], Call[Result]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Result:
        call = await asyncio.to_thread(make, self._frontend, *args, **kwargs)
        ended = asyncio.Event()
        call.collector.ended.add_done_callback(_from_any_thread(lambda _: ended.set()))
        with self._frontend.thread.running(call.requests):
            await ended.wait()
        return await asyncio.to_thread(call.result)  # which may parse long answers


def _from_any_thread(callback: Callable[[Any], object]) -> Callable[[Any], None]:
    loop = asyncio.get_running_loop()

    def post(event: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            loop.call_soon_threadsafe(callback, event)

    return post
