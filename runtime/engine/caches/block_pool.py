"""Numbered places in an executor's memory: blocks of pages, or slots of recurrent state."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence


class BlockPool:
    """A block is in use, or evictable (free, with its key kept), or blank.

    A block's first use faults its pages in, which is wasted on a prefix that never comes back.
    So past `soft_limit` blocks, the pool evicts rather than touch more. The first prompt that
    misses because of this lifts the limit.
    """

    def __init__(self, size: int, soft_limit: int | None = None) -> None:
        self.size = size
        self._soft_limit = size if soft_limit is None else soft_limit
        self._evicted_early: OrderedDict[Hashable, None] = OrderedDict()  # the oldest first
        self._ref_counts: Counter[int] = Counter()
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blank: list[int] = []
        # Blocks from here on are blank too. They go last, so that their memory stays untouched.
        self._untouched = 0
        self._block_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._ref_counts)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._block_of

    def look_up(self, key: Hashable) -> bool:
        """Whether a prompt that wants this key finds it."""
        if key not in self._block_of and key in self._evicted_early:
            self._soft_limit = self.size
            self._evicted_early.clear()
        return key in self._block_of

    def share(self, key: Hashable) -> int:
        """Takes one more reference to a cached block."""
        block = self._block_of[key]
        self._evictable.pop(block, None)
        self._ref_counts[block] += 1
        return block

    def allocate(self, count: int) -> list[int]:
        """That many must be free."""
        blocks = [self._take() for _ in range(count)]
        self._ref_counts.update(blocks)
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        """They will be evicted in this order."""
        for block in blocks:
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            del self._ref_counts[block]
            if block in self._key_of:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def offer(self, block: int, key: Hashable) -> None:
        """Offers a block that is in use for reuse, unless another already has its key."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def evict(self, key: Hashable) -> None:
        if (block := self._block_of.pop(key, None)) is not None:
            del self._key_of[block]
            if block in self._evictable:
                del self._evictable[block]
                self._blank.append(block)

    def _take(self) -> int:
        untouched = self.size - self._untouched
        if not self._blank:
            if untouched and (self._untouched < self._soft_limit or not self._evictable):
                self._untouched += 1
                return self._untouched - 1
            key = self._key_of[next(iter(self._evictable))]
            self._evicted_early[key] = None
            while len(self._evicted_early) > untouched:  # the whole pool would have lost these too
                self._evicted_early.popitem(last=False)
            self.evict(key)
        return self._blank.pop()
