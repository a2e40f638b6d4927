"""The state of recurrent layers: a slot for each running request, and snapshots to resume from."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from aotpack.runtime.engine.caches.block_pool import BlockPool
from aotpack.runtime.engine.caches.manager import CacheManager
from aotpack.runtime.engine.caches.snapshots import CopyState, Snapshots
from aotpack.runtime.engine.request import Request
from aotpack.runtime.targets import Array

# In tokens, before a prompt's end: the opening of an answer, which a chat template may leave out
# of the next turn, and a question about a long text.
TEMPLATE_TAIL, QUESTION = 8, 256
LEAST_GAIN = 32  # tokens that a planned snapshot must save, since it costs a step of its own
MOST_BEHIND = 8  # tokens to compute again after rejected drafts, past which a step takes no drafts


@dataclass(slots=True)
class _Plan:
    resumes_from: Hashable | None
    positions: list[int]  # of the snapshots to take, in order
    latest: Hashable | None = None  # an unplanned snapshot, which the next one replaces


class RecurrentState(CacheManager):
    """For an executor that cannot copy state. Every request starts from zeros."""

    can_go_back = False

    def __init__(self, input_name: str, pool: BlockPool, block_size: int) -> None:
        super().__init__(input_name, pool, block_size)
        self._slots: dict[Request, int] = {}

    def longest_hit(self, request: Request, limit: int) -> int:
        return 0

    def resume(self, request: Request, hit: int, seen: int) -> None:
        pass

    def missing(self, request: Request, tokens: int) -> int:
        return request not in self._slots

    def grow(self, request: Request, count: int) -> None:
        (self._slots[request],) = self.pool.allocate(1)

    def offer(self, request: Request, filled: range) -> None:
        pass

    def forget(self, request: Request) -> None:
        pass

    def release(self, request: Request) -> list[int]:
        return [self._slots.pop(request)] if request in self._slots else []

    def program_input(self, requests: Sequence[Request]) -> Array:
        return np.array([[self._slots[request]] for request in requests], np.int32)


class SnapshottedState(RecurrentState):
    """State exists only at a chunk's end, so a chunk is cut where a snapshot is planned."""

    can_go_back = True

    def __init__(
        self,
        input_name: str,
        pool: BlockPool,
        block_size: int,
        copy: CopyState,
        snapshots: Snapshots,
    ) -> None:
        super().__init__(input_name, pool, block_size)
        self._copy, self._snapshots = copy, snapshots
        self._plans: dict[Request, _Plan] = {}
        self._backups: dict[Request, tuple[int, int]] = {}  # a slot, and its position

    def longest_hit(self, request: Request, limit: int) -> int:
        hits = range(limit, 0, -1)
        return next((hit for hit in hits if self._snapshots.look_up(self.key(request, hit - 1))), 0)

    def resume(self, request: Request, hit: int, seen: int) -> None:
        positions = _likely_partings(request, self.block_size, hit, seen)
        self._plans[request] = _Plan(self.key(request, hit - 1) if hit else None, positions)

    def grow(self, request: Request, count: int) -> None:
        start = self._plans[request].resumes_from
        snapshot = self._snapshots.touch(start) if start else None
        super().grow(request, count)
        if snapshot:
            self._snapshots.load(self._slots[request], snapshot)

    def offer(self, request: Request, filled: range) -> None:
        plan, key = self._plans[request], self.key(request, filled[-1])
        if request.computed % self.block_size or key in self._snapshots:
            return
        if plan.latest:
            self._snapshots.evict(plan.latest)
        self._snapshots.take(self._slots[request], key)
        plan.latest = None if request.computed in plan.positions else key

    def forget(self, request: Request) -> None:
        for block in range(len(request.block_hashes)):
            if (key := self.key(request, block)) in self._snapshots:
                self._snapshots.evict(key)

    def release(self, request: Request) -> list[int]:
        del self._plans[request]
        backup = [self._backups.pop(request)[0]] if request in self._backups else []
        return super().release(request) + backup

    def chunk_end(self, request: Request, end: int) -> int:
        stops = self._plans[request].positions
        return next((stop for stop in stops if request.computed < stop < end), end)

    def most_drafts(self, request: Request, asked: int) -> int:
        """They stop at a block's end, or the answer would pass it with no snapshot."""
        length = len(request.token_ids)
        is_far_behind = length - request.computed > MOST_BEHIND
        return 0 if is_far_behind else min(asked, -length % self.block_size)

    def save(self, request: Request) -> bool:
        if self.pool.free:
            (backup,) = self.pool.allocate(1)
            self._copy(self._slots[request], backup)
            self._backups[request] = backup, request.computed
        return request in self._backups

    def roll_back(self, request: Request, kept: int) -> int:
        """The accepted drafts are computed again, as a few more rows of the next step."""
        spare, saved_at = self._backups.pop(request)
        if kept < request.computed:
            self._slots[request], spare, kept = spare, self._slots[request], saved_at
        self.pool.release([spare])
        return kept


def _likely_partings(request: Request, block_size: int, hit: int, seen: int) -> list[int]:
    """The ends of the blocks, past its hit, after which a later prompt may well differ."""
    start, end = hit * block_size, len(request.block_hashes) * block_size  # no hit can be longer
    images_end = request.prompt.images[-1].end if request.prompt.images else 0
    places = [seen * block_size, images_end, request.first_wanted - TEMPLATE_TAIL]
    places += [end - QUESTION] if end - start > 2 * QUESTION else []
    chosen = [start]
    for place in sorted(places):
        boundary = min(place - place % block_size, end)
        spares_the_tower = chosen[-1] < images_end <= boundary
        if boundary - chosen[-1] >= LEAST_GAIN or spares_the_tower:
            chosen.append(boundary)
    return chosen[1:]
