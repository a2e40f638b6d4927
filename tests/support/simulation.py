"""The scheduler, the caches and the tower, over a model of what an executor's memory holds."""

from collections import Counter
from types import SimpleNamespace

import numpy as np

from aotpack.runtime.engine.caches.attention import FullAttention, SlidingWindow
from aotpack.runtime.engine.caches.block_pool import BlockPool
from aotpack.runtime.engine.caches.coordinator import Caches
from aotpack.runtime.engine.caches.recurrent import RecurrentState, SnapshottedState
from aotpack.runtime.engine.caches.snapshots import Snapshots
from aotpack.runtime.engine.encoder_cache import EncoderCache
from aotpack.runtime.engine.pooling import Pooling
from aotpack.runtime.engine.request import PlacedImage, Prompt, Request
from aotpack.runtime.engine.scheduler import Scheduler
from aotpack.runtime.engine.tower import Tower

IMAGE_TOKEN = 9
FULL = 0  # among `windows`


class Scripted(Request):
    """Answers with a fixed number of tokens, each of which follows from those before it."""

    def __init__(self, token_ids, answer=1, guessing=None, **prompt):
        super().__init__(Prompt(list(token_ids), **prompt), listener=None)
        self.length = len(token_ids) + answer
        self.guessing = guessing  # a source of drafts, most of which are right

    def consume(self, rows):
        """A row is the content at its position. Those after a wrong draft are passed over."""
        for row in rows:
            if row == content(self, self.token_ids, len(self.token_ids) - 1):
                self.token_ids.append(sum(self.token_ids) % 3)
                self.first_wanted += 1
        self.finished = len(self.token_ids) == self.length
        self.drafts = []
        while self.guessing and len(self.token_ids + self.drafts) < self.length - 1:
            mistake = self.guessing.random() < 0.3
            self.drafts.append((sum(self.token_ids + self.drafts) + mistake) % 3)

    def report(self):
        pass


class Pooled(Pooling):
    """Checks that it gets each row that its method needs, once and in order."""

    def __init__(self, token_ids, method, **prompt):
        super().__init__(Prompt(token_ids, **prompt), None, method)
        positions = {"cls": [0], "last": [len(token_ids) - 1], "mean": range(len(token_ids))}
        self.awaited = [content(self, token_ids, position) for position in positions[method]]

    def consume(self, rows):
        assert rows == self.awaited[: len(rows)]
        del self.awaited[: len(rows)]
        super().consume(np.zeros((len(rows), 1)))
        assert self.finished == (not self.awaited)


def content(request, token_ids, position):
    """All that the key, the value and the state at a position depend on."""
    images = tuple((i.start, i.digest) for i in request.prompt.images if i.start <= position)
    return request.prompt.cache_salt, tuple(token_ids[: position + 1]), images


def image(start, end, digest):
    return PlacedImage(start, end, digest, lambda: {"digest": digest})


class Simulation:
    """It has a cache group for each of `windows`, and recurrent state if it has `slots`.

    With `snapshot_blocks` of 0 its snapshots take slots, and with None it cannot copy state. With
    `largest_whole_image`, images attend both ways.
    """

    def __init__(
        self,
        blocks=64,
        block_size=4,
        budget=32,
        running=8,
        *,
        windows=(FULL,),
        slots=0,
        snapshot_blocks=2,
        prefix_caching=True,
        soft_limit=None,
        image_capacity=32,
        tower_slices=1,
        largest_whole_image=0,
    ):
        self.pool, self.block_size = BlockPool(blocks, soft_limit), block_size
        self.windows = {f"table {number}": window for number, window in enumerate(windows)}
        managers = [
            SlidingWindow(name, self.pool, block_size, window, max(budget, largest_whole_image))
            if window
            else FullAttention(name, self.pool, block_size)
            for name, window in self.windows.items()
        ]
        if slots:
            managers.append(self._state_manager(BlockPool(slots), snapshot_blocks))
        self.caches = Caches(managers, block_size, prefix_caching)
        images = EncoderCache(image_capacity)
        self.scheduler = Scheduler(
            self.caches,
            images,
            token_budget=budget,
            max_running=running,
            whole_images=bool(largest_whole_image),
        )
        self._overrun = max(0, largest_whole_image - 1)
        self.tower, self._tower_slices = Tower(images, self._begin_tower), tower_slices
        self.tower_run = None
        self.pages, self.states, self.seen = {}, {}, Counter()

    def run(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        while self.scheduler.running or self.scheduler.waiting:
            self.step()

    def abort(self, request):
        self.scheduler.remove(request)
        self.tower.drop_unwanted()
        assert not self.tower_run or self.tower.cache.awaited, "the tower runs for nobody"

    def step(self):
        scheduler = self.scheduler
        waiting, preemptions = set(scheduler.waiting), scheduler.preemptions
        chunks = scheduler.schedule()
        is_moving = chunks or scheduler.preemptions > preemptions or self.tower.cache.awaited
        assert is_moving, "the scheduler is stuck"
        is_one_whole_text = not self.caches.managers and len(chunks) == 1
        excess = sum(c.end - c.start for c in chunks) - scheduler.token_budget
        assert is_one_whole_text or excess <= self._overrun
        for request, _, end, _ in chunks if self._overrun else ():
            assert not request.prompt.images_within(end, end), "a chunk ends inside an image"
            self.seen["overruns"] += excess > 0
        assert len({chunk.request for chunk in chunks}) == len(chunks)
        if scheduler.preemptions > preemptions:
            assert not waiting & set(scheduler.running)
        self.seen["batches"] += len(chunks) > 1
        self.seen["steps beside the tower"] += bool(chunks and self.tower_run)
        for chunk, rows in zip(chunks, self._execute(chunks), strict=True):
            self._update(chunk, rows)
        assert not self.tower.run(0)
        self._check_accounts()
        return chunks

    def _update(self, chunk, rows):
        request, length = chunk.request, len(chunk.request.token_ids)
        if rows:
            request.consume(rows)
        accepted = max(0, len(request.token_ids) - length - 1)
        rejected = max(0, chunk.end - length) - accepted
        self.scheduler.advance(chunk, rejected)
        self.seen.update(accepted=accepted, rollbacks=request.computed < chunk.end - rejected)
        if request.finished:
            self.abort(request)

    def _check_accounts(self):
        images, running = self.tower.cache, self.scheduler.running
        sizes = [entry.size for entry in images.entries.values()]
        assert len(sizes) == 1 or sum(sizes) <= images.capacity
        assert len(running) <= self.scheduler.max_running
        held = set().union(*self._held_blocks().values())
        assert self.pool.free == self.pool.size - len(held) and held <= set(range(self.pool.size))
        for pool in self.caches.pools[1:]:
            assert pool.free == pool.size - len(running)

    def _held_blocks(self):
        """By request and group."""
        return {
            (request, name): set(self.caches.program_inputs([request])[name][0].tolist())
            for request in self.scheduler.running
            for name in self.windows
        }

    def _execute(self, chunks):
        """Each chunk's wanted rows."""
        if not chunks:
            return []
        tokens = {chunk.request: chunk.request.token_ids + chunk.request.drafts for chunk in chunks}
        inputs = self.caches.program_inputs([chunk.request for chunk in chunks])
        for request, start, end, wanted in chunks:
            assert start == request.computed < end <= len(tokens[request])
            assert not wanted or start <= wanted.start < wanted.stop <= end
            assert inputs or (start, end) == (0, len(request.token_ids))
            for each in request.prompt.images_within(start, end):
                assert bytes(self.tower.cache.entry(request, each).features) == each.digest
        if "slots" in inputs:
            self._advance_states(chunks, tokens, inputs["slots"][:, 0].tolist())
        self._write_and_read_pages(chunks, tokens, inputs)
        return [[content(c.request, tokens[c.request], i) for i in c.wanted] for c in chunks]

    def _advance_states(self, chunks, tokens, slots):
        assert len(set(slots)) == len(slots)
        for (request, start, end, _), slot in zip(chunks, slots, strict=True):
            assert start == 0 or self.states[slot] == content(request, tokens[request], start - 1)
            self.states[slot] = content(request, tokens[request], end - 1)

    def _write_and_read_pages(self, chunks, tokens, inputs):
        size = self.block_size
        holders = Counter(block for blocks in self._held_blocks().values() for block in blocks)
        for name, window in self.windows.items():
            tables = inputs[name].tolist()
            for (request, start, end, _), table in zip(chunks, tables, strict=True):
                for position in range(start, end):
                    assert holders[table[position // size]] == 1, "a shared block was written"
                    place = table[position // size], position % size
                    self.pages[place] = name, content(request, tokens[request], position)
            for (request, start, end, _), table in zip(chunks, tables, strict=True):
                for position in range(max(0, start - window + 1) if window else 0, end):
                    place = table[position // size], position % size
                    assert self.pages[place] == (name, content(request, tokens[request], position))
                used = table[: -(-end // size)]
                self.seen["windows moved"] += len(set(used)) < len(used)

    def _state_manager(self, slots, snapshot_blocks):
        if snapshot_blocks is None:
            return RecurrentState("slots", slots, self.block_size)
        snapshots = Snapshots.in_slots(slots, self._copy_state)
        if snapshot_blocks:
            snapshots = Snapshots(self.pool, snapshot_blocks, self._save_state, self._load_state)
        return SnapshottedState("slots", slots, self.block_size, self._copy_state, snapshots)

    def _save_state(self, slot, blocks):
        for part, block in enumerate(blocks):
            for offset in range(self.block_size):
                self.pages[block, offset] = part, self.states[slot]

    def _load_state(self, slot, blocks):
        _, self.states[slot] = self.pages[blocks[0], 0]
        for part, block in enumerate(blocks):
            assert self.pages[block, 0] == (part, self.states[slot])

    def _copy_state(self, source, target):
        self.states[target] = self.states.get(source)

    def _begin_tower(self, inputs):
        assert not self.tower_run, "two towers are in progress"
        slices = iter(range(1, self._tower_slices))

        def resume(_):
            if next(slices, None):
                return None
            self.tower_run = None
            return [np.frombuffer(inputs["digest"], np.uint8)]

        def cancel():
            self.tower_run = None
            self.seen["towers stopped"] += 1

        self.tower_run = SimpleNamespace(resume=resume, cancel=cancel)
        return self.tower_run
