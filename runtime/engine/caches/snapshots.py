"""Copies of recurrent state. They lie in a pool's free blocks, and are evicted like any others."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from aotpack.runtime.engine.caches.block_pool import BlockPool

CopyState = Callable[[int, int], None]  # from a slot, to a slot


@dataclass(frozen=True)
class Snapshots:
    pool: BlockPool
    size: int  # the blocks that one takes
    save: Callable[[int, Sequence[int]], None]  # from a slot, to blocks
    load: Callable[[int, Sequence[int]], None]  # to a slot, from blocks

    @classmethod
    def in_slots(cls, slots: BlockPool, copy: CopyState) -> "Snapshots":
        """For an executor whose pages cannot hold state: they take the slots that are idle."""

        def load(slot: int, snapshot: Sequence[int]) -> None:
            if slot != snapshot[0]:  # the request may have been given the snapshot's own
                copy(snapshot[0], slot)

        return cls(slots, 1, lambda slot, snapshot: copy(slot, snapshot[0]), load)

    def __contains__(self, key: Hashable) -> bool:
        return all((key, part) in self.pool for part in range(self.size))

    def look_up(self, key: Hashable) -> bool:
        return all(self.pool.look_up((key, part)) for part in range(self.size))

    def take(self, slot: int, key: Hashable) -> None:
        """Unless running requests hold too much of the pool."""
        if self.pool.free >= self.size:
            self.evict(key)  # some parts of an earlier one may be left
            self.save(slot, blocks := self.pool.allocate(self.size))
            for part, block in enumerate(blocks):
                self.pool.offer(block, (key, part))
            self.pool.release(blocks)

    def touch(self, key: Hashable) -> list[int]:
        """Its blocks, which are now the last to be evicted."""
        blocks = [self.pool.share((key, part)) for part in range(self.size)]
        self.pool.release(blocks)
        return blocks

    def evict(self, key: Hashable) -> None:
        for part in range(self.size):
            self.pool.evict((key, part))
