"""The Python API."""

import os
import weakref
from collections.abc import Generator, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Self, Unpack

from aotpack.runtime.api import prepare
from aotpack.runtime.api.frontend import Frontend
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
from aotpack.runtime.engine.request import Request
from aotpack.runtime.errors import AotpackError, EngineError, OptionError
from aotpack.runtime.host import return_freed_memory
from aotpack.runtime.inputs.messages import Message
from aotpack.runtime.outputs.results import CompletionOutput, RequestOutput, Stats
from aotpack.runtime.package import Package
from aotpack.runtime.package.tasks import tasks_of
from aotpack.runtime.params.engine import EngineKeywords, EngineOptions
from aotpack.runtime.params.sampling import SamplingParams
from aotpack.runtime.targets import Array


class BaseLLM:
    """What `LLM` and `AsyncLLM` have in common."""

    def __init__(
        self,
        path: str | os.PathLike[str] | Package,
        *,
        sha256: str | None = None,
        public_key: str | os.PathLike[str] | None = None,
        signature: str | os.PathLike[str] | None = None,
        trust_grammars: bool = True,
        **options: Unpack[EngineKeywords],
    ) -> None:
        if not isinstance(package := path, Package):
            package = Package.open(
                package, sha256=sha256, public_key=public_key, signature=signature
            )
        elif (sha256, public_key, signature) != (None, None, None):
            raise OptionError("sha256, public_key and signature go with a path or a URL")
        frontend = Frontend(package, EngineOptions(**options), trust_grammars=trust_grammars)
        self._open: Frontend | None = frontend
        self._finalizer = weakref.finalize(self, frontend.close)
        self.device = frontend.engine.executor.device
        self.has_chat_template = frontend.prompts.can_chat
        self.max_model_len = frontend.engine.max_model_len
        self.tasks: tuple[str, ...] = tasks_of(frontend.model)
        pooling = frontend.model.get("pooling")
        self.labels = tuple(pooling["labels"]) if pooling else ()  # of the columns of `classify`

    @property
    def _frontend(self) -> Frontend:
        if (frontend := self._open) is None:
            raise EngineError("the engine is closed")
        return frontend

    def _close(self) -> None:
        self._finalizer.detach()
        with suppress(EngineError):  # it is closed already
            self._frontend.close()
        self._open = None  # and with it the tokenizer and the package's mapping
        return_freed_memory()

    def _stats(self) -> Stats:
        self._frontend.thread.wait_for_posts()
        return self._frontend.engine.stats()


class LLM(BaseLLM):
    """A running package. Calls from several threads are batched together."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Fails any open request, and releases the threads and the memory."""
        self._close()

    def generate(
        self, prompts: Prompts, params: Params = None, **keywords: Unpack[SchedulingKeywords]
    ) -> list[RequestOutput]:
        """Continues one prompt or several, with no chat template."""
        return self._run(prepare.generate(self._frontend, prompts, params, **keywords))

    def chat(
        self, messages: Conversations, params: Params = None, **keywords: Unpack[ToolKeywords]
    ) -> list[RequestOutput]:
        """Answers one conversation or several, and parses the reasoning and any tool calls."""
        return self._run(prepare.chat(self._frontend, messages, params, **keywords))

    def stream(
        self,
        prompt: TextOrIds | Sequence[Message],
        params: SamplingParams | None = None,
        **keywords: Unpack[ChatKeywords],
    ) -> Generator[CompletionOutput, None, None]:
        """Yields what each step adds to a prompt or a conversation. Closing it aborts."""
        events: SimpleQueue[Any] = SimpleQueue()
        requests = prepare.stream(self._frontend, prompt, params, events.put, **keywords)
        return self._stream(requests, events)

    def embed(self, prompts: PoolingInputs, **keywords: Unpack[EmbeddingKeywords]) -> Array:
        """The float32 embedding of one prompt or of several, as [prompts, width]."""
        return self._run(prepare.pool(self._frontend, "embed", prompts, **keywords))

    def classify(self, prompts: PoolingInputs, **keywords: Unpack[PoolingKeywords]) -> Array:
        """The probability of each label, as [prompts, labels]."""
        return self._run(prepare.pool(self._frontend, "classify", prompts, **keywords))

    def score(
        self,
        queries: Contents,
        documents: Contents,
        **keywords: Unpack[PoolingKeywords],
    ) -> Array:
        """How well each document fits the one query, or its own, as [documents]."""
        return self._run(prepare.score(self._frontend, queries, documents, **keywords))

    def logits(self, prompt: TextOrIds) -> Array:
        """The float32 logits after each token, or a pooling model's hidden rows."""
        return self._run(prepare.logits(self._frontend, prompt))

    def stats(self) -> Stats:
        return self._stats()

    def _run(self, call: Call[Result]) -> Result:
        with self._frontend.thread.running(call.requests):
            return call.result()

    def _stream(
        self, requests: Sequence[Request], events: SimpleQueue[Any]
    ) -> Generator[CompletionOutput, None, None]:
        with self._frontend.thread.running(requests):
            unfinished = len(requests)
            while unfinished:
                if isinstance(event := events.get(), AotpackError):
                    raise event
                _, output = event
                unfinished -= output.finish_reason is not None
                yield output
