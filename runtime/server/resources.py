"""What all the packages of one server share: threads for slow work, and memory for images."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar

from aotpack.runtime.server.image_memory import ImageMemory
from aotpack.runtime.server.options import ServerOptions

# Slow work has threads of its own, so that plain requests never queue behind it.
Pool = Literal["prompt", "body", "image", "grammar", "digest"]
_THREADS: dict[Pool, int] = {"prompt": 8, "body": 1, "image": 4, "grammar": 2, "digest": 1}

T = TypeVar("T")


class Resources:
    def __init__(self, options: ServerOptions) -> None:
        self.image_memory = ImageMemory(options.image_memory)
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

    def close(self) -> None:
        for threads in self._pools.values():
            threads.shutdown(wait=False, cancel_futures=True)
