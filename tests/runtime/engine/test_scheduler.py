"""The scheduler under seeded random load, against a model of what each cache slot holds."""

import random
from collections import Counter

import pytest

from aotpack.runtime.engine.block_pool import BlockPool
from aotpack.runtime.engine.encoder_cache import EncoderCache
from aotpack.runtime.engine.request import PlacedImage, Prompt, Request
from aotpack.runtime.engine.scheduler import Scheduler

IMAGE_TOKEN = 9


class Scripted(Request):
    """Answers with a fixed number of tokens, each of which follows from those before it."""

    def __init__(self, token_ids, answer=1, **prompt):
        super().__init__(Prompt(list(token_ids), **prompt), listener=None)
        self.length = len(token_ids) + answer

    def consume(self, rows):
        self.token_ids.append(sum(self.token_ids) % 3)
        self.first_wanted += 1
        self.finished = len(self.token_ids) == self.length

    def report(self):
        pass

    def content(self, position):
        """All that the key and value at a position depend on."""
        images = tuple((i.start, i.digest) for i in self.prompt.images if i.start <= position)
        return self.prompt.cache_salt, tuple(self.token_ids[: position + 1]), images


class Simulation:
    def __init__(self, blocks=64, block_size=4, budget=32, running=8, images=(32, 16), **options):
        self.scheduler = Scheduler(
            BlockPool(blocks),
            EncoderCache(*images),
            block_size=block_size,
            token_budget=budget,
            max_running=running,
            **options,
        )
        self.slots = {}
        self.encoded = 0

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
        assert sum(chunk.end - chunk.start for chunk in chunks) <= scheduler.token_budget
        assert len({chunk.request for chunk in chunks}) == len(chunks)
        if scheduler.preemptions > preemptions:
            assert not waiting & set(scheduler.running)
        self._encode(chunks)
        self._execute(chunks)
        for chunk in chunks:
            scheduler.advance(chunk)
            if chunk.wanted:
                chunk.request.consume(None)
            if chunk.request.finished:
                scheduler.remove(chunk.request)
        held = {block for request in scheduler.running for block in request.blocks}
        assert scheduler.pool.free == scheduler.pool.size - len(held)
        assert held <= set(range(scheduler.pool.size))
        return chunks

    def _encode(self, chunks):
        cache, sizes = self.scheduler.encodings, []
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
        size = self.scheduler.block_size
        holders = Counter(block for request in self.scheduler.running for block in request.blocks)
        for request, start, end, _ in chunks:
            assert start == request.computed < end <= len(request.token_ids)
            for position in range(start, end):
                block = request.blocks[position // size]
                assert holders[block] == 1, "a shared block was written"
                self.slots[block, position % size] = request.content(position)
        for request, _, end, _ in chunks:
            for position in range(end):
                slot = request.blocks[position // size], position % size
                assert self.slots[slot] == request.content(position)


def random_request(rng, longest):
    """Few tokens and few images, so that many prompts share a prefix."""
    length = rng.randint(1, longest - 1)
    ids, images = [], []
    while len(ids) < length:
        size = rng.choice([3, 10])
        if rng.random() < 0.15 and len(ids) + size < length:
            digest = bytes([size, rng.randrange(3)])
            images.append(PlacedImage(len(ids), len(ids) + size, digest, dict))
            ids += [IMAGE_TOKEN] * size
        ids.append(int(rng.random() < 0.05))
    return Scripted(
        ids,
        answer=rng.randint(1, longest - len(ids)),
        priority=rng.choice([0, 0, 0, -1, 1]),
        cache_salt=rng.choice(["", "", "", "other"]),
        images=tuple(images),
    )


@pytest.mark.parametrize("seed", range(20))
def test_invariants_hold_and_every_request_ends(seed):
    rng, hits, preemptions = random.Random(seed), 0, 0
    for _ in range(10):
        blocks, block_size = rng.randint(4, 24), rng.choice([1, 2, 4])
        simulation = Simulation(
            blocks,
            block_size,
            budget=rng.choice([1, 3, 8, 64]),
            running=rng.choice([1, 3, 16]),
            images=(rng.choice([4, 13, 100]), rng.choice([4, 16])),
            prefix_caching=rng.random() < 0.8,
        )
        scheduler = simulation.scheduler
        requests = [random_request(rng, min(40, blocks * block_size)) for _ in range(20)]
        arrivals, aborted = list(requests), set()
        for _ in range(20_000):
            while arrivals and rng.random() < 0.4:
                scheduler.add(arrivals.pop())
            if (present := scheduler.running + scheduler.waiting) and rng.random() < 0.01:
                aborted.add(victim := rng.choice(present))
                scheduler.remove(victim)
            elif present:
                simulation.step()
            elif not arrivals:
                break
        assert all(request.finished or request in aborted for request in requests)
        assert scheduler.pool.free == blocks
        assert not any(entry.holders for entry in scheduler.encodings.entries.values())
        hits, preemptions = hits + scheduler.cache_hits, preemptions + scheduler.preemptions
    assert hits and preemptions, "the load was too light to show anything"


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


def test_an_image_is_encoded_once_however_many_steps_and_requests_use_it():
    simulation = Simulation(budget=3, prefix_caching=False)
    ids, images = [0, *[IMAGE_TOKEN] * 10, 0], (PlacedImage(1, 11, b"a", dict),)
    simulation.run(Scripted(ids, images=images), Scripted(ids, images=images))
    assert simulation.encoded == 1
