"""All of a model's caches as one, so that a scheduler need not know their kinds."""

from collections.abc import Sequence
from itertools import chain, zip_longest

from aotpack.runtime.engine.caches.block_pool import BlockPool
from aotpack.runtime.engine.caches.hashing import hash_blocks
from aotpack.runtime.engine.caches.manager import CacheManager
from aotpack.runtime.engine.request import Request
from aotpack.runtime.targets import Array


class Caches:
    """An encoder's has no managers."""

    def __init__(
        self, managers: Sequence[CacheManager], block_size: int, prefix_caching: bool
    ) -> None:
        self.managers = managers
        self.block_size = block_size
        self.can_go_back = all(manager.can_go_back for manager in managers)
        self.prefix_caching = prefix_caching and self.can_go_back and bool(managers)
        self.pools = list(dict.fromkeys(manager.pool for manager in managers))  # the pages' first
        self._full_blocks: dict[Request, int] = {}  # of each request that has been admitted
        self._saved: set[Request] = set()

    def __contains__(self, request: Request) -> bool:
        return request in self._full_blocks

    def admit(self, request: Request) -> bool:
        """Starts it from the longest prefix that every cache has, if there is room for the rest.

        That room is taken now, so that no prefill is thrown away.
        """
        seen, hit = self._longest_hits(request)
        for manager in self.managers:
            manager.resume(request, hit, seen)
        self._full_blocks[request], request.computed = hit, hit * self.block_size
        if not self.grow(request, len(request.token_ids)):
            self.release(request)
        return request in self

    def grow(self, request: Request, tokens: int) -> bool:
        """Takes all that it needs in order to reach that many tokens, or nothing."""
        needs = [(m, count) for m in self.managers if (count := m.missing(request, tokens)) > 0]
        if needs and any(
            sum(count for manager, count in needs if manager.pool is pool) > pool.free
            for pool in self.pools
        ):
            return False
        for manager, count in reversed(needs):  # state first: new pages may evict its snapshot
            manager.grow(request, count)
        return True

    def chunk_end(self, request: Request, end: int) -> int:
        for manager in self.managers:
            end = manager.chunk_end(request, end)
        return end

    def most_drafts(self, request: Request, asked: int) -> int:
        return min(manager.most_drafts(request, asked) for manager in self.managers)

    def save(self, request: Request) -> bool:
        """Must come before tokens that `advance` may undo. Returns False if there is no room."""
        if request not in self._saved and all(each.save(request) for each in self.managers):
            self._saved.add(request)
        return request in self._saved

    def advance(self, request: Request, end: int, kept: int) -> None:
        """Records that the program has run up to `end`, and that tokens from `kept` were wrong."""
        request.computed = end
        if request in self._saved:
            self._saved.remove(request)
            request.computed = min(manager.roll_back(request, kept) for manager in self.managers)
        full = request.computed // self.block_size
        if not (filled := range(self._full_blocks[request], full)):
            return
        self._full_blocks[request] = full
        if self.prefix_caching:
            hash_blocks(request, full, self.block_size)
        for manager in self.managers:
            if self.prefix_caching:
                manager.offer(request, filled)
            manager.trim(request)

    def release(self, request: Request) -> None:
        if self._full_blocks.pop(request, None) is None:
            return
        self._saved.discard(request)
        request.computed = 0
        for pool in self.pools:
            _release_tails_first(
                pool, [m.release(request) for m in self.managers if m.pool is pool]
            )

    def forget(self, request: Request) -> None:
        """Takes a request's prefix out of the cache, since the cause of a failure may be in it."""
        for manager in self.managers:
            manager.forget(request)

    def program_inputs(self, requests: Sequence[Request]) -> dict[str, Array]:
        return {manager.input_name: manager.program_input(requests) for manager in self.managers}

    def _longest_hits(self, request: Request) -> tuple[int, int]:
        """The first cache's, and that of all. One that shortens a hit may cost another its own."""
        if not self.prefix_caching:
            return 0, 0
        hash_blocks(request, limit := request.first_wanted // self.block_size, self.block_size)
        hit = seen = self.managers[0].longest_hit(request, limit)
        agreed, turn = 1, 1
        while agreed < len(self.managers):
            own = self.managers[turn % len(self.managers)].longest_hit(request, hit)
            hit, agreed, turn = own, agreed + 1 if own == hit else 1, turn + 1
        return seen, hit


def _release_tails_first(pool: BlockPool, tables: Sequence[Sequence[int]]) -> None:
    """A prefix's tail is useless without its head, in any group."""
    by_position = chain.from_iterable(zip_longest(*(reversed(table) for table in tables)))
    pool.release([block for block in by_position if block is not None])
