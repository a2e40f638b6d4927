"""The state that every route shares."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Literal, TypeVar

from aotpack.runtime.api.frontend import Frontend
from aotpack.runtime.engine.grammars.constraint import Grammar
from aotpack.runtime.engine.grammars.sources import GrammarSpec
from aotpack.runtime.errors import RequestError
from aotpack.runtime.host import share_one_heap
from aotpack.runtime.inputs.template_traits import TemplateTraits
from aotpack.runtime.outputs.token_bytes import TokenNames
from aotpack.runtime.package import Package
from aotpack.runtime.package.tasks import require_task
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.server.engine_client import EngineClient
from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.image_memory import ImageMemory
from aotpack.runtime.server.metrics import Metrics
from aotpack.runtime.server.options import ServerOptions
from aotpack.runtime.server.text_limits import TextLimits

# Slow work has threads of its own, so that plain requests never queue behind it.
Pool = Literal["prompt", "body", "image", "grammar", "digest"]
_THREADS: dict[Pool, int] = {"prompt": 8, "body": 1, "image": 4, "grammar": 2, "digest": 1}

T = TypeVar("T")


def open_frontend(package: Package, options: EngineOptions) -> Frontend:
    if "vision" in package.manifest["model"]:
        share_one_heap()  # or the image threads together would overrun --image-memory
    return Frontend(package, options, trust_grammars=False)


class Service:
    """Made on the event loop that will serve it."""

    def __init__(self, package: Package, frontend: Frontend, options: ServerOptions) -> None:
        self._package = package
        self.frontend = frontend
        source = frontend.manifest["source"]
        self.names = options.served_model_name or (source.get("adapter", source)["model"],)
        self.metrics = Metrics(self.names[0], frontend.engine.stats)
        capacity = frontend.options.max_num_seqs + options.max_num_queued_reqs
        self.client = EngineClient(frontend.thread, self.metrics, capacity)
        self.token_names = TokenNames(frontend.prompts.tokenizer)
        self.traits = TemplateTraits(frontend.prompts.chat_template, frontend.prompts.tokenizer)
        self.text_limits = TextLimits(frontend.prompts, frontend.engine.max_model_len)
        # Loading it holds the GIL, so it is done before there is a request to stall.
        with suppress(RequestError):
            require_task(frontend.model, "generate")
            frontend.grammar_compiler  # noqa: B018
        self.image_memory = ImageMemory(options.image_memory)
        self.metrics.image_memory.set_function(lambda: self.image_memory.used)
        self._pools = {
            pool: ThreadPoolExecutor(count, f"aotpack-{pool}") for pool, count in _THREADS.items()
        }

    async def run_in_thread(
        self, work: Callable[..., T], *arguments: Any, pool: Pool = "prompt"
    ) -> T:
        """If it is cancelled, it waits for work that has begun, which still holds its memory."""
        future = self._pools[pool].submit(work, *arguments)
        result = asyncio.wrap_future(future)
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            future.cancel()
            await asyncio.gather(result, return_exceptions=True)
            raise
        finally:
            del future, result  # they hold an error, whose traceback holds this frame

    async def grammar(self, wanted: GrammarSpec | None) -> Grammar | None:
        if wanted is None:
            return None
        is_quick = self.frontend.grammar_compiler.is_quick(wanted.sources)
        pool: Pool = "prompt" if is_quick else "grammar"
        return await self.run_in_thread(self.frontend.grammar_compiler.compile, wanted, pool=pool)

    async def package_sha256(self) -> str:
        """The first call reads the whole package, so that the start need not."""
        return await self.run_in_thread(lambda: self._package.sha256, pool="digest")

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"the model {name!r} does not exist; this server has {', '.join(self.names)}"
            raise HttpError(404, message, "model", "model_not_found")

    def close(self) -> None:
        for threads in self._pools.values():
            threads.shutdown(wait=False, cancel_futures=True)
