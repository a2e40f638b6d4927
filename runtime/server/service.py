"""What every route shares."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from aotpack.runtime.chat.dialect import Dialect
from aotpack.runtime.errors import RequestError
from aotpack.runtime.frontend import Frontend
from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.formats import Format
from aotpack.runtime.server.jobs import Dispatcher
from aotpack.runtime.server.logprobs import TokenNames
from aotpack.runtime.server.metrics import Metrics
from aotpack.runtime.server.options import ServerOptions
from aotpack.runtime.structured.constraint import Grammar
from aotpack.runtime.tasks import require_task

# Text averages about four. Tokenizing is slow, so what is far too long is refused unread.
MAX_CHARACTERS_PER_TOKEN = 32
CHARACTERS_ALWAYS_READ = 1 << 16

T = TypeVar("T")


class Service:
    """Made on the event loop that will serve it."""

    def __init__(self, frontend: Frontend, options: ServerOptions, max_num_seqs: int) -> None:
        self.frontend = frontend
        self.names = options.served_model_name or (frontend.manifest["source"]["model"],)
        self.metrics = Metrics(self.names[0], frontend.engine.stats)
        capacity = max_num_seqs + options.max_num_queued_reqs
        self.dispatcher = Dispatcher(frontend.thread, self.metrics, capacity)
        self.token_names = TokenNames(frontend.prompts.tokenizer)
        self.dialect = Dialect(frontend.prompts.chat_template, frontend.prompts.tokenizer)
        self.max_characters = max(
            CHARACTERS_ALWAYS_READ, MAX_CHARACTERS_PER_TOKEN * frontend.engine.max_model_len
        )
        # Loading it holds the interpreter, so it is done before there is a request to stall.
        with suppress(RequestError):
            require_task(frontend.model, "generate")
            frontend.grammar_compiler  # noqa: B018
        # Slow work has threads of its own, so that plain requests never queue behind it.
        self._prompt_threads = ThreadPoolExecutor(8, "aotpack-prompt")
        self._image_threads = ThreadPoolExecutor(4, "aotpack-image")
        self._grammar_threads = ThreadPoolExecutor(2, "aotpack-grammar")

    async def off_loop(
        self, work: Callable[..., T], *arguments: Any, has_images: bool = False
    ) -> T:
        threads = self._image_threads if has_images else self._prompt_threads
        return await asyncio.wrap_future(threads.submit(work, *arguments))

    async def grammar(self, wanted: Format | None) -> Grammar | None:
        if wanted is None:
            return None
        is_quick = self.frontend.grammar_compiler.is_quick(wanted.sources)
        threads = self._prompt_threads if is_quick else self._grammar_threads
        return await asyncio.wrap_future(threads.submit(self.frontend.grammar, *wanted))

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"the model {name!r} does not exist; this server has {', '.join(self.names)}"
            raise HttpError(404, message, "model", "model_not_found")

    def check_text_length(self, characters: int, field: str) -> None:
        tokens = self.frontend.engine.max_model_len
        if characters > self.max_characters:
            raise RequestError(
                f"the prompt is too long: it has {characters} characters, and the maximum "
                f"context length (--max-model-len) is {tokens} tokens",
                field,
            )

    def close(self) -> None:
        for threads in (self._prompt_threads, self._image_threads, self._grammar_threads):
            threads.shutdown(wait=False, cancel_futures=True)
