"""The KV cache's blocks, and the hashes by which the prefix cache finds them."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from aotpack.runtime.engine.request import Request


class BlockPool:
    """A block is in use, or evictable (free, with its hash kept), or blank.

    A block's first use faults its pages in, which is wasted on a prefix that never comes back.
    So past `soft_limit` blocks, the pool evicts rather than touch more. The first prompt that
    misses because of this lifts the limit.
    """

    def __init__(self, size: int, soft_limit: int | None = None) -> None:
        self.size = size
        self._soft_limit = size if soft_limit is None else soft_limit
        self._evicted_early: OrderedDict[bytes, None] = OrderedDict()  # the oldest first
        self._ref_counts: Counter[int] = Counter()
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blank: list[int] = []
        # Blocks from here on are blank too. They go last, so that their memory stays untouched.
        self._untouched = 0
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._ref_counts)

    def cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        blocks = []
        for digest in hashes:
            if digest not in self._block_of:
                if digest in self._evicted_early:
                    self._soft_limit = self.size
                    self._evicted_early.clear()
                break
            blocks.append(self._block_of[digest])
        return blocks

    def allocate(self, count: int, cached: Sequence[int] = ()) -> list[int] | None:
        """`cached` and then `count` more blocks, or None if there are too few."""
        if count + sum(block in self._evictable for block in cached) > self.free:
            return None
        for block in cached:
            self._evictable.pop(block, None)
        blocks = [*cached, *(self._take() for _ in range(count))]
        self._ref_counts.update(blocks)
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        # A prefix's tail is useless without its head, so the tail is evicted first.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            del self._ref_counts[block]
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def cache_block(self, block: int, digest: bytes) -> None:
        """Offers a full block for reuse, unless another already holds the same prefix."""
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._hash_of[block] = digest

    def evict(self, block: int) -> None:
        if block in self._hash_of:
            del self._block_of[self._hash_of.pop(block)]

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        untouched = self.size - self._untouched
        if untouched and (self._untouched < self._soft_limit or not self._evictable):
            self._untouched += 1
            return self._untouched - 1
        block, _ = self._evictable.popitem(last=False)
        self._evicted_early[self._hash_of[block]] = None
        while len(self._evicted_early) > untouched:  # the whole pool would have lost these too
            self._evicted_early.popitem(last=False)
        self.evict(block)
        return block


def hash_blocks(request: Request, count: int, block_size: int) -> list[bytes]:
    """The hashes of the request's first `count` blocks, which must be full."""
    hashes = request.block_hashes
    for start in range(len(hashes) * block_size, count * block_size, block_size):
        # SHA-256, since a collision would let one client steer another's answer.
        digest = hashlib.sha256(hashes[-1] if hashes else _root_hash(request))
        digest.update(array("i", request.token_ids[start : start + block_size]))
        for image in request.prompt.images_within(start, start + block_size):
            digest.update(image.digest + array("i", [image.start - start]).tobytes())
        hashes.append(digest.digest())
    return hashes[:count]


def _root_hash(request: Request) -> bytes:
    keys = request.prompt.cache_salt, request.extra_hash_key
    return hashlib.sha256(ascii(keys).encode()).digest()
