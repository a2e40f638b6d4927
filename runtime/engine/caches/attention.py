"""The pages of attention layers: all of a request's, or only those that a window still sees."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from aotpack.runtime.engine.caches.block_pool import BlockPool
from aotpack.runtime.engine.caches.manager import CacheManager
from aotpack.runtime.engine.request import Request
from aotpack.runtime.targets import Array


@dataclass(slots=True)
class _Table:
    first: int  # the blocks before this one have been freed
    blocks: list[int]


class FullAttention(CacheManager):
    def __init__(self, input_name: str, pool: BlockPool, block_size: int) -> None:
        super().__init__(input_name, pool, block_size)
        self._tables: dict[Request, _Table] = {}

    def longest_hit(self, request: Request, limit: int) -> int:
        misses = (block for block in range(limit) if not self._is_cached(request, block))
        return next(misses, limit)

    def resume(self, request: Request, hit: int, seen: int) -> None:
        first = self._first_read(hit)
        blocks = [self.pool.share(self.key(request, block)) for block in range(first, hit)]
        self._tables[request] = _Table(first, blocks)

    def missing(self, request: Request, tokens: int) -> int:
        table = self._tables[request]
        return -(-tokens // self.block_size) - table.first - len(table.blocks)

    def grow(self, request: Request, count: int) -> None:
        self._tables[request].blocks += self.pool.allocate(count)

    def offer(self, request: Request, filled: range) -> None:
        table = self._tables[request]
        for block in filled:
            self.pool.offer(table.blocks[block - table.first], self.key(request, block))

    def forget(self, request: Request) -> None:
        for block in range(len(request.block_hashes)):
            self.pool.evict(self.key(request, block))

    def release(self, request: Request) -> list[int]:
        return self._tables.pop(request).blocks

    def program_input(self, requests: Sequence[Request]) -> Array:
        tables = [self._tables[request] for request in requests]
        result = np.zeros((len(tables), max(t.first + len(t.blocks) for t in tables)), np.int32)
        for row, table in zip(result, tables, strict=True):
            row[table.first : table.first + len(table.blocks)] = table.blocks
            if table.first:  # a kernel may read these and mask them, so they are no one else's
                row[: table.first] = table.blocks[0]
        return result

    def _first_read(self, computed_blocks: int) -> int:
        """The token after those attends to no block before this one."""
        return 0

    def _is_cached(self, request: Request, block: int) -> bool:
        return self.pool.look_up(self.key(request, block))


class SlidingWindow(FullAttention):
    """A request holds its window, and room for one chunk beyond it."""

    def __init__(
        self, input_name: str, pool: BlockPool, block_size: int, window: int, longest_chunk: int
    ) -> None:
        super().__init__(input_name, pool, block_size)
        self._behind = -(-window // block_size)
        self._most = most_window_blocks(window, block_size, longest_chunk)

    def longest_hit(self, request: Request, limit: int) -> int:
        hit = block = limit
        while block > self._first_read(hit):
            block -= 1
            if not self._is_cached(request, block):
                hit = block
        return hit

    def missing(self, request: Request, tokens: int) -> int:
        room = self._most - len(self._tables[request].blocks)
        return min(super().missing(request, tokens), room)

    def trim(self, request: Request) -> None:
        table = self._tables[request]
        count = self._first_read(request.computed // self.block_size) - table.first
        self.pool.release(table.blocks[:count])
        del table.blocks[:count]
        table.first += count

    def _first_read(self, computed_blocks: int) -> int:
        return max(0, computed_blocks - self._behind)


def most_window_blocks(window: int, block_size: int, longest_chunk: int) -> int:
    """That one request holds at once. A chunk may start at the last token of a block."""
    return -(-window // block_size) + -(-(block_size - 1 + longest_chunk) // block_size)
