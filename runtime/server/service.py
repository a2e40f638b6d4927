"""One package as the routes see it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from aotpack.runtime.api.frontend import Frontend
from aotpack.runtime.engine.grammars.constraint import Grammar
from aotpack.runtime.engine.grammars.sources import GrammarSpec
from aotpack.runtime.errors import RequestError
from aotpack.runtime.host import share_one_heap
from aotpack.runtime.outputs.token_bytes import TokenNames
from aotpack.runtime.package import Package
from aotpack.runtime.package.tasks import require_task
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.server.engine_client import EngineClient
from aotpack.runtime.server.metrics import Metrics
from aotpack.runtime.server.resources import Pool, Resources
from aotpack.runtime.server.text_limits import TextLimits


def open_frontend(package: Package, options: EngineOptions) -> Frontend:
    if "vision" in package.manifest["model"]:
        share_one_heap()  # or the image threads together would overrun --image-memory
    return Frontend(package, options, trust_grammars=False)


class Service:
    """Made on the event loop that will serve it."""

    def __init__(
        self,
        package: Package,
        frontend: Frontend,
        names: tuple[str, ...],
        resources: Resources,
        queue_length: int,
    ) -> None:
        self.package, self.frontend, self.names = package, frontend, names
        self.run_in_thread, self.image_memory = resources.run_in_thread, resources.image_memory
        self.metrics = Metrics(self.names[0], frontend.engine.stats)
        capacity = frontend.options.max_num_seqs + queue_length
        self.client = EngineClient(frontend.thread, self.metrics, capacity)
        self.token_names = TokenNames(frontend.prompts.tokenizer)
        self.text_limits = TextLimits(frontend.prompts, frontend.engine.max_model_len)
        # Loading it holds the GIL, so it is done before there is a request to stall.
        with suppress(RequestError):
            require_task(frontend.model, "generate")
            frontend.grammar_compiler  # noqa: B018
        if frontend.prompts.takes_images:
            self.metrics.image_memory.set_function(lambda: resources.image_memory.used)
        self._open_requests = 0
        self._one_ended = asyncio.Event()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1
            self._one_ended.set()

    async def wait_until_unused(self) -> None:
        while self._open_requests:
            self._one_ended.clear()
            await self._one_ended.wait()

    async def grammar(self, wanted: GrammarSpec | None) -> Grammar | None:
        if wanted is None:
            return None
        is_quick = self.frontend.grammar_compiler.is_quick(wanted.sources)
        pool: Pool = "prompt" if is_quick else "grammar"
        return await self.run_in_thread(self.frontend.grammar_compiler.compile, wanted, pool=pool)

    async def package_sha256(self) -> str:
        """The first call reads the whole package, so that the start need not."""
        return await self.run_in_thread(lambda: self.package.sha256, pool="digest")
