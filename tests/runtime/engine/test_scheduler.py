"""The scheduler under seeded random load, against a model of what the cache and the state hold."""

import random
from collections import Counter

import numpy as np
import pytest

from aotpack.runtime.engine.block_pool import BlockPool
from aotpack.runtime.engine.encoder_cache import EncoderCache
from aotpack.runtime.engine.pooling import Pooling
from aotpack.runtime.engine.request import PlacedImage, Prompt, Request
from aotpack.runtime.engine.scheduler import Scheduler

IMAGE_TOKEN = 9
EVENTS = {
    "decoder": {"batches", "preemptions", "hits", "accepted"},
    "recurrent": {"batches", "preemptions"},
    "encoder": {"batches"},
}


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


class Simulation:
    def __init__(self, blocks=64, block_size=4, budget=32, running=8, images=(32, 16), **options):
        self.scheduler = Scheduler(
            BlockPool(blocks, options.pop("soft_limit", None)),
            EncoderCache(*images),
            block_size=block_size,
            token_budget=budget,
            max_running=running,
            **options,
        )
        self.recurrent = False
        self.pages, self.states = {}, {}
        self.encoded = self.accepted = 0

    def run(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        while self.scheduler.running or self.scheduler.waiting:
            self.step()

    def step(self):
        scheduler = self.scheduler
        waiting, preemptions = set(scheduler.waiting), scheduler.preemptions
        chunks = scheduler.schedule()
        assert chunks or scheduler.preemptions > preemptions, "the scheduler is stuck"
        is_one_whole_text = not scheduler.block_size and len(chunks) == 1
        assert is_one_whole_text or sum(c.end - c.start for c in chunks) <= scheduler.token_budget
        assert len({chunk.request for chunk in chunks}) == len(chunks)
        if scheduler.preemptions > preemptions:
            assert not waiting & set(scheduler.running)
        self._encode(chunks)
        for chunk, rows in zip(chunks, self._execute(chunks), strict=True):
            request, length = chunk.request, len(chunk.request.token_ids)
            if rows:
                request.consume(rows)
            accepted = max(0, len(request.token_ids) - length - 1)
            scheduler.advance(chunk, rejected=max(0, chunk.end - length) - accepted)
            self.accepted += accepted
            if request.finished:
                scheduler.remove(request)
        slots = [request.slot for request in scheduler.running] + scheduler.free_slots
        assert sorted(slots) == list(range(len(slots))) and len(slots) <= scheduler.max_running
        held = {block for request in scheduler.running for block in request.blocks}
        assert scheduler.pool.free == scheduler.pool.size - len(held)
        assert held <= set(range(scheduler.pool.size))
        return chunks

    def _encode(self, chunks):
        cache, sizes = self.scheduler.encoder_cache, []
        for request, start, end, _ in chunks:
            for image in request.prompt.images_within(start, end):
                if (entry := cache.entry(request, image)).features is None:
                    entry.features = image.digest
                    sizes.append(entry.size)
                assert entry.features == image.digest
        self.encoded += len(sizes)
        assert len(sizes) == 1 or sum(sizes) <= cache.step_budget
        assert (
            len(cache.entries) == 1 or sum(e.size for e in cache.entries.values()) <= cache.capacity
        )

    def _execute(self, chunks):
        """Each chunk's wanted rows."""
        tokens = {chunk.request: chunk.request.token_ids + chunk.request.drafts for chunk in chunks}
        for request, start, end, wanted in chunks:
            assert start == request.computed < end <= len(tokens[request])
            assert not wanted or start <= wanted.start < wanted.stop <= end
            if not self.scheduler.block_size:
                assert (start, end) == (0, len(request.token_ids))
            if self.recurrent:
                before = content(request, tokens[request], start - 1)
                assert start == 0 or self.states[request.slot] == before
                self.states[request.slot] = content(request, tokens[request], end - 1)
        if self.scheduler.block_size:
            self._write_and_read_pages(chunks, tokens)
        return [[content(c.request, tokens[c.request], i) for i in c.wanted] for c in chunks]

    def _write_and_read_pages(self, chunks, tokens):
        size = self.scheduler.block_size
        holders = Counter(block for request in self.scheduler.running for block in request.blocks)
        for request, start, end, _ in chunks:
            for position in range(start, end):
                block = request.blocks[position // size]
                assert holders[block] == 1, "a shared block was written"
                self.pages[block, position % size] = content(request, tokens[request], position)
        for request, _, end, _ in chunks:
            for position in range(end):
                place = request.blocks[position // size], position % size
                assert self.pages[place] == content(request, tokens[request], position)


def random_request(rng, longest, kind):
    """Few tokens and few images, so that many prompts share a prefix."""
    length = rng.randint(1, longest - 1)
    ids, images = [], []
    while len(ids) < length:
        size = rng.choice([3, 10])
        if kind != "encoder" and rng.random() < 0.15 and len(ids) + size < length:
            digest = bytes([size, rng.randrange(3)])
            images.append(PlacedImage(len(ids), len(ids) + size, digest, dict))
            ids += [IMAGE_TOKEN] * size
        ids.append(int(rng.random() < 0.05))
    prompt = {
        "priority": rng.choice([0, 0, 0, -1, 1]),
        "cache_salt": rng.choice(["", "", "", "other"]),
        "images": tuple(images),
    }
    if kind == "encoder" or rng.random() < 0.3:
        return Pooled(ids, rng.choice(["cls", "last", "mean"]), **prompt)
    guessing = rng if kind == "decoder" and rng.random() < 0.5 else None
    return Scripted(ids, rng.randint(1, longest - len(ids)), guessing, **prompt)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("kind", ["decoder", "recurrent", "encoder"])
def test_invariants_hold_and_every_request_ends(kind, seed):
    rng, seen = random.Random(seed), Counter()
    for _ in range(15):
        blocks, block_size = rng.randint(4, 24), rng.choice([1, 2, 4])
        simulation = Simulation(
            *((0, None) if kind == "encoder" else (blocks, block_size)),
            budget=rng.choice([1, 3, 8, 64]),
            running=rng.choice([1, 3, 16]),
            images=(rng.choice([4, 13, 100]), rng.choice([4, 16])),
            prefix_caching=kind != "recurrent" and rng.random() < 0.8,
            soft_limit=blocks // 3 if seed % 2 else None,
        )
        simulation.recurrent = kind == "recurrent"
        scheduler = simulation.scheduler
        requests = [random_request(rng, min(40, blocks * block_size), kind) for _ in range(20)]
        arrivals, aborted = list(requests), set()
        for _ in range(20_000):
            while arrivals and rng.random() < 0.4:
                scheduler.add(arrivals.pop())
            if (present := scheduler.running + scheduler.waiting) and rng.random() < 0.01:
                aborted.add(victim := rng.choice(present))
                scheduler.remove(victim)
            elif present:
                seen["batches"] += len(simulation.step()) > 1
            elif not arrivals:
                break
        assert all(request.finished or request in aborted for request in requests)
        assert scheduler.pool.free == scheduler.pool.size
        assert not any(entry.holders for entry in scheduler.encoder_cache.entries.values())
        seen.update(hits=scheduler.cache_hits, preemptions=scheduler.preemptions)
        seen.update(accepted=simulation.accepted)
    assert set(+seen) == EVENTS[kind], "the load was too light to show anything"


def test_running_requests_go_first_and_then_the_queue_by_priority_and_arrival():
    simulation = Simulation(budget=7)
    running = Scripted([1], answer=9, priority=5)
    simulation.scheduler.add(running)
    simulation.step()
    early, late, urgent = Scripted([2] * 4), Scripted([3] * 4), Scripted([4] * 4, priority=-1)
    for request in (early, late, urgent):
        simulation.scheduler.add(request)
    spans = [(chunk.request, chunk.end - chunk.start) for chunk in simulation.step()]
    assert spans == [(running, 1), (urgent, 4), (early, 2)]


def test_the_least_urgent_request_is_preempted_and_keeps_its_output():
    simulation = Simulation(blocks=2)
    idle, urgent = Scripted([1] * 4, answer=4, priority=1), Scripted([2] * 4, answer=4)
    for request in (idle, urgent):
        simulation.scheduler.add(request)
    simulation.step()
    assert [chunk.request for chunk in simulation.step()] == [urgent]
    assert simulation.scheduler.waiting == [idle] and len(idle.token_ids) == 5


def test_a_waiting_request_never_preempts():
    simulation = Simulation(blocks=2)
    simulation.scheduler.add(Scripted([1] * 5, answer=3, priority=9))
    simulation.step()
    simulation.run(Scripted([2], priority=-9))
    assert simulation.scheduler.preemptions == 0


def test_drafts_take_only_the_tokens_and_blocks_that_nobody_needs():
    simulation = Simulation(blocks=3, budget=6)
    guesser, late = Scripted([1, 1], answer=9, guessing=random.Random(0)), Scripted([2] * 3)
    simulation.scheduler.add(guesser)
    simulation.step()
    simulation.scheduler.add(late)
    assert [chunk.end - chunk.start for chunk in simulation.scheduler.schedule()] == [3, 3]
    simulation.scheduler.pool.release([guesser.blocks.pop()])
    simulation.scheduler.pool.allocate(1)
    assert [chunk.end - chunk.start for chunk in simulation.scheduler.schedule()] == [2, 3]


def test_a_hit_stops_short_of_the_prompts_end_and_needs_the_same_salt():
    simulation = Simulation()
    requests = [Scripted(range(8)), Scripted(range(8)), Scripted(range(9))]
    requests.append(Scripted(range(9), cache_salt="mine"))
    for request in requests:
        simulation.run(request)
    assert [request.cached_tokens for request in requests] == [0, 4, 8, 0]


def test_the_stalest_prefix_is_evicted_tail_first():
    simulation = Simulation(blocks=5)
    for ids in ([1] * 8, [2] * 8, [3] * 8):
        simulation.run(Scripted(ids))
    simulation.run(oldest := Scripted([1] * 5))
    assert oldest.cached_tokens == 4


def test_prompts_that_never_come_back_touch_no_more_blocks_and_a_shared_prefix_stays():
    simulation = Simulation(soft_limit=8)
    requests = [Scripted([0] * 8 + [own] * 9) for own in range(1, 20)]
    for request in requests:
        simulation.run(request)
    assert {block for block, _ in simulation.pages} == set(range(8))
    assert [request.cached_tokens for request in requests] == [0] + [8] * 18


def test_a_conversation_outgrows_the_soft_limit_and_still_hits():
    simulation, ids = Simulation(soft_limit=2), []
    for turn in range(8):
        simulation.run(request := Scripted(ids + [turn] * 7))
        assert request.cached_tokens == max(0, len(ids) - 4)
        ids = request.token_ids


def test_the_first_miss_that_the_soft_limit_causes_lifts_it():
    simulation = Simulation(soft_limit=4)
    rounds = [[Scripted([user] * 13) for user in range(5)] for _ in range(3)]
    for requests in rounds:
        for request in requests:
            simulation.run(request)
    assert rounds[1][0].cached_tokens == 0
    assert [request.cached_tokens for request in rounds[2]] == [12] * 5


def test_an_image_is_encoded_once_however_many_steps_and_requests_use_it():
    simulation = Simulation(budget=3, prefix_caching=False)
    ids, images = [0, *[IMAGE_TOKEN] * 10, 0], (PlacedImage(1, 11, b"a", dict),)
    simulation.run(Scripted(ids, images=images), Scripted(ids, images=images))
    assert simulation.encoded == 1
