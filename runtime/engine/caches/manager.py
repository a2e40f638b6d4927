"""The questions that every kind of cache answers."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

from aotpack.runtime.engine.caches.block_pool import BlockPool
from aotpack.runtime.engine.request import Request
from aotpack.runtime.targets import Array


class CacheManager(ABC):
    """Keeps one group of layers' memory for each request. A prefix is counted in whole blocks.

    The defaults suit a cache with an entry for each token, which can stop and go back anywhere.
    """

    can_go_back = True  # to a cached prefix, or to before a draft

    def __init__(self, input_name: str, pool: BlockPool, block_size: int) -> None:
        self.input_name = input_name
        self.pool = pool
        self.block_size = block_size

    @abstractmethod
    def longest_hit(self, request: Request, limit: int) -> int:
        """The longest prefix, up to `limit`, that the request could resume from."""

    @abstractmethod
    def resume(self, request: Request, hit: int, seen: int) -> None:
        """Starts the request at a hit. An earlier request has had its first `seen` blocks."""

    @abstractmethod
    def missing(self, request: Request, tokens: int) -> int:
        """How much more of the pool it needs, in order to reach that many tokens."""

    @abstractmethod
    def grow(self, request: Request, count: int) -> None:
        """Takes what `missing` asked for."""

    @abstractmethod
    def offer(self, request: Request, filled: range) -> None:
        """Offers for reuse the blocks that it has just filled."""

    @abstractmethod
    def forget(self, request: Request) -> None:
        """Takes all of its prefixes out of the cache."""

    def trim(self, request: Request) -> None:  # noqa: B027
        """Frees what no later token will read."""

    @abstractmethod
    def release(self, request: Request) -> list[int]:
        """Lets go of the request, and returns its part of the pool in the order of positions."""

    @abstractmethod
    def program_input(self, requests: Sequence[Request]) -> Array:
        """Tells the program where each request's memory is."""

    def chunk_end(self, request: Request, end: int) -> int:
        """How far a chunk may go that could reach `end`."""
        return end

    def most_drafts(self, request: Request, asked: int) -> int:
        """That may follow the request's tokens."""
        return asked

    def save(self, request: Request) -> bool:
        """Prepares to go back from the next chunk. Returns False if there is no room for that."""
        return True

    def roll_back(self, request: Request, kept: int) -> int:
        """Undoes the tokens past `kept`, after `save`. Returns how many are then computed."""
        return kept

    def key(self, request: Request, block: int) -> Hashable:
        return self.input_name, request.block_hashes[block]
