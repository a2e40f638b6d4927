"""The cache's blocks: who holds them, and which hold a prefix worth keeping."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is held by requests, or idle with its hash kept, or blank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blank: list[int] = []
        # Blocks from here on are blank too. They go last, so that their memory stays untouched.
        self._untouched = 0
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        blocks = []
        for digest in hashes:
            if digest not in self._block_of:
                break
            blocks.append(self._block_of[digest])
        return blocks

    def acquire(self, count: int, cached: Sequence[int] = ()) -> list[int] | None:
        """`cached` and then `count` more blocks, or None if there are too few."""
        if count + sum(block in self._idle for block in cached) > self.free:
            return None
        for block in cached:
            self._idle.pop(block, None)
        blocks = [*cached, *(self._take() for _ in range(count))]
        self._holders.update(blocks)
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        # A prefix's tail is useless without its head, so the tail is evicted first.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def remember(self, block: int, digest: bytes) -> None:
        """Offers a full block for reuse, unless another already holds the same prefix."""
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._hash_of[block] = digest

    def forget(self, block: int) -> None:
        if block in self._hash_of:
            del self._block_of[self._hash_of.pop(block)]

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        if self._untouched < self.size:
            self._untouched += 1
            return self._untouched - 1
        block, _ = self._idle.popitem(last=False)
        self.forget(block)
        return block
