"""Keeps the engine full with a job's inputs, and writes each result as it comes."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from aotpack.runtime.api.frontend import Frontend
from aotpack.runtime.batch.client import Client
from aotpack.runtime.batch.job import Input, Job, Result
from aotpack.runtime.batch.ledger import Ledger
from aotpack.runtime.batch.results import open_results, result_id
from aotpack.runtime.errors import RequestError
from aotpack.runtime.package import Package
from aotpack.runtime.package.manifest import default_name
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.server.models import Models
from aotpack.runtime.server.options import ServerOptions
from aotpack.runtime.server.service import open_frontend

_SPARE_REQUESTS = 16  # beyond those that run, so that one is ready when another ends
_OPEN_BYTES = 64 << 20  # no more are begun while the open inputs hold this much
# These change no answer, so a batch that ran out of memory may resume with others.
_FREE_TO_CHANGE = {
    "device",
    "threads",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_memory",
    "gpu_memory_utilization",
    "enable_prefix_caching",
    "speculative_config",
    "limit_mm_per_prompt",
    "allowed_media_domains",
    "allowed_local_media_path",
}


@dataclass
class Tally:
    total: int
    done: int  # with those that failed, and those of earlier runs
    failed: int


# Is told before the first result and after each, with its failure if it has one.
Watcher = Callable[[Tally, str | None], None]
Finish = Callable[[str, Result], None]


def run(
    job: Job[Any],
    package: Package,
    engine: EngineOptions,
    server: ServerOptions,
    output: Path | None,
    watcher: Watcher,
) -> Tally:
    digest = _job_digest(job, package, engine)

    def inputs() -> Iterator[tuple[str, Input[Any]]]:
        return ((result_id(digest, each.identity), each) for each in job.inputs())

    def finish(key: str, result: Result) -> None:
        results.write(key, result.fields)
        tally.done += 1
        tally.failed += result.failure is not None
        watcher(tally, result.failure)

    with (
        closing(Ledger(key for key, _ in inputs())) as ledger,
        open_results(output, ledger) as results,
    ):
        tally = Tally(ledger.total, ledger.total - ledger.left, results.failed)
        watcher(tally, None)
        if ledger.left:
            left = (each for each in inputs() if ledger.take(each[0]))
            with closing(open_frontend(package, engine)) as frontend:
                asyncio.run(_serve(job, left, package, frontend, server, finish))
        if ledger.left:
            raise RequestError(f"{ledger.left} of the inputs changed or went during the batch")
    return tally


def _job_digest(job: Job[Any], package: Package, engine: EngineOptions) -> bytes:
    """The manifest stands for the package, since it has each member's checksum."""
    flags = {k: v for k, v in asdict(engine).items() if v and k not in _FREE_TO_CHANGE}
    text = json.dumps([package.manifest, flags, job.settings], default=str)
    return hashlib.sha256(text.encode()).digest()


async def _serve(
    job: Job[Any],
    inputs: Iterator[tuple[str, Input[Any]]],
    package: Package,
    frontend: Frontend,
    options: ServerOptions,
    finish: Finish,
) -> None:
    with closing(Models(options)) as models:
        names = options.served_model_name or (default_name(package.manifest),)
        models.add(package, frontend, names)
        await job.check(client := Client(models))
        await _keep_full(job, inputs, client, finish)


async def _keep_full(
    job: Job[Any], inputs: Iterator[tuple[str, Input[Any]]], client: Client, finish: Finish
) -> None:
    room = client.service.frontend.options.max_num_seqs + _SPARE_REQUESTS
    sizes: dict[asyncio.Task[None], int] = {}  # of the open inputs

    async def answer(key: str, given: Input[Any]) -> None:
        finish(key, await job.result(client, given.value, key))

    async def let_some_end() -> None:
        ended, _ = await asyncio.wait(sizes, return_when=asyncio.FIRST_COMPLETED)
        for task in ended:
            del sizes[task]
            task.result()

    try:
        for key, given in inputs:
            sizes[asyncio.create_task(answer(key, given))] = given.size
            while len(sizes) >= room or sum(sizes.values()) >= _OPEN_BYTES:
                await let_some_end()
        while sizes:
            await let_some_end()
    finally:
        for task in sizes:
            task.cancel()
        await asyncio.gather(*sizes, return_exceptions=True)
