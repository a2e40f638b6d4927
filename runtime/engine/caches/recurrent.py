"""The state of recurrent layers: a slot for each running request, and snapshots in the others."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from aotpack.runtime.engine.caches.block_pool import BlockPool
from aotpack.runtime.engine.caches.manager import CacheManager
from aotpack.runtime.engine.request import Request
from aotpack.runtime.targets import Array

# In tokens, before a prompt's end: the opening of an answer, which a chat template may leave out
# of the next turn, and a question about a long text.
TEMPLATE_TAIL, QUESTION = 8, 256
LEAST_GAIN = 32  # tokens that a planned snapshot must save, since it costs a step of its own
MOST_BEHIND = 8  # tokens to compute again after rejected drafts, past which a step takes no drafts

CopyState = Callable[[int, int], None]  # from a slot, to a slot


@dataclass(slots=True)
class _State:
    resumes_from: Hashable | None
    planned: list[int]  # the positions of the snapshots to come, in order
    slot: int | None = None
    latest: Hashable | None = None  # an unplanned snapshot, which the next one replaces
    backup: tuple[int, int] | None = None  # a slot, and the position that it was saved at


class RecurrentState(CacheManager):
    """State exists only at a chunk's end, so a chunk is cut where a snapshot is planned.

    With no `copy`, there are no snapshots and no drafts.
    """

    def __init__(
        self, input_name: str, pool: BlockPool, block_size: int, copy: CopyState | None
    ) -> None:
        super().__init__(input_name, pool, block_size)
        self.can_go_back = copy is not None
        self._copy = copy
        self._states: dict[Request, _State] = {}

    def longest_hit(self, request: Request, limit: int) -> int:
        hits = (hit for hit in range(limit, 0, -1) if self.pool.look_up(self.key(request, hit - 1)))
        return next(hits, 0)

    def resume(self, request: Request, hit: int, seen: int) -> None:
        planned = self._plan(request, hit * self.block_size, seen * self.block_size)
        self._states[request] = _State(self.key(request, hit - 1) if hit else None, planned)

    def missing(self, request: Request, tokens: int) -> int:
        return self._states[request].slot is None

    def grow(self, request: Request, count: int) -> None:
        state, snapshot = self._states[request], None
        if state.resumes_from:
            snapshot = self.pool.share(state.resumes_from)
            self.pool.release([snapshot])  # it is now the last to go, and may yet be all there is
        (state.slot,) = self.pool.allocate(1)
        if self._copy and snapshot is not None and snapshot != state.slot:
            self._copy(snapshot, state.slot)

    def offer(self, request: Request, filled: range) -> None:
        if request.computed % self.block_size:
            return
        state, key = self._states[request], self.key(request, filled[-1])
        is_planned = request.computed in state.planned
        if key in self.pool:
            return
        if state.latest:
            self.pool.evict(state.latest)
        state.latest = None
        if (snapshot := self._duplicate(state)) is not None:
            self.pool.offer(snapshot, key)
            self.pool.release([snapshot])
            state.latest = None if is_planned else key

    def release(self, request: Request) -> list[int]:
        state = self._states.pop(request)
        slots = [state.slot, state.backup[0] if state.backup else None]
        return [slot for slot in slots if slot is not None]

    def program_input(self, requests: Sequence[Request]) -> Array:
        return np.array([[self._states[request].slot] for request in requests], np.int32)

    def chunk_end(self, request: Request, end: int) -> int:
        planned = self._states[request].planned
        return next((stop for stop in planned if request.computed < stop < end), end)

    def can_draft(self, request: Request) -> bool:
        return len(request.token_ids) - request.computed <= MOST_BEHIND

    def save(self, request: Request) -> bool:
        state = self._states[request]
        if (slot := self._duplicate(state)) is not None:
            state.backup = slot, request.computed
        return slot is not None

    def roll_back(self, request: Request, kept: int) -> int:
        """The accepted drafts are computed again, as a few more rows of the next step."""
        state = self._states[request]
        assert state.backup and state.slot is not None
        (spare, saved_at), state.backup = state.backup, None
        if kept < request.computed:
            state.slot, spare, kept = spare, state.slot, saved_at
        self.pool.release([spare])
        return kept

    def _duplicate(self, state: _State) -> int | None:
        if not (self._copy and self.pool.free) or state.slot is None:
            return None
        (slot,) = self.pool.allocate(1)
        self._copy(state.slot, slot)
        return slot

    def _plan(self, request: Request, start: int, seen: int) -> list[int]:
        """Where a later prompt is likely to part from this one."""
        end = len(request.block_hashes) * self.block_size  # no hit can be longer
        images_end = request.prompt.images[-1].end if request.prompt.images else 0
        places = [seen, images_end, request.first_wanted - TEMPLATE_TAIL]
        places += [end - QUESTION] if end - start > 2 * QUESTION else []
        planned = [start]
        for place in sorted(places):
            boundary = min(place - place % self.block_size, end)
            spares_the_tower = planned[-1] < images_end <= boundary
            if boundary - planned[-1] >= LEAST_GAIN or spares_the_tower:
                planned.append(boundary)
        return planned[1:]
