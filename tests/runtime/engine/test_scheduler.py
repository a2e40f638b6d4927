"""The scheduler under seeded random load, and its policy."""

import random
from collections import Counter

import pytest

from aotpack.runtime.engine.caches import recurrent
from aotpack.runtime.engine.caches.attention import most_window_blocks
from support.simulation import FULL, IMAGE_TOKEN, Pooled, Scripted, Simulation, image

_ALWAYS = {"batches", "aborts", "preemptions", "steps beside the tower", "towers stopped"}
EVENTS = {
    "full": _ALWAYS | {"hits", "accepted"},
    "windows": _ALWAYS | {"hits", "accepted", "windows moved"},
    "state": _ALWAYS | {"hits", "accepted", "rollbacks"},
    "windows and state": _ALWAYS | {"hits", "accepted", "windows moved", "rollbacks"},
    "windows and whole images": _ALWAYS | {"hits", "accepted", "windows moved", "overruns"},
    "state that cannot be copied": _ALWAYS,
    "encoder": {"batches", "aborts"},
}


def random_request(rng, longest, kind):
    """Few tokens and few images, so that many prompts share a prefix."""
    length = rng.randint(1, longest - 1)
    ids, images = [], []
    while len(ids) < length:
        size = rng.choice([3, 10])
        if kind != "encoder" and rng.random() < 0.15 and len(ids) + size < length:
            digest = bytes([size, rng.randrange(3)])
            images.append(image(len(ids), len(ids) + size, digest))
            ids += [IMAGE_TOKEN] * size
        ids.append(int(rng.random() < 0.05))
    prompt = {
        "priority": rng.choice([0, 0, 0, -1, 1]),
        "cache_salt": rng.choice(["", "", "", "other"]),
        "images": tuple(images),
    }
    if kind == "encoder" or rng.random() < 0.3:
        return Pooled(ids, rng.choice(["cls", "last", "mean"]), **prompt)
    guessing = rng if kind != "state that cannot be copied" and rng.random() < 0.5 else None
    return Scripted(ids, rng.randint(1, longest - len(ids)), guessing, **prompt)


def random_simulation(rng, kind, has_soft_limit):
    """With the longest request that fits, in a cache that has room for little more."""
    size, budget, running = rng.choice([1, 2, 4]), rng.choice([1, 3, 8, 64]), rng.choice([1, 3, 16])
    windows = [] if kind == "encoder" else [FULL]
    if "windows" in kind:
        windows = rng.choice([[FULL, 5], [FULL, 2, 9, 9], [7], [1, 4]])
    longest = min(40, (whole := rng.randint(4, 24)) * size)
    whole_image = 10 if "whole images" in kind else 0
    chunk = max(budget, whole_image)
    blocks = sum(min(whole, most_window_blocks(w, size, chunk)) if w else whole for w in windows)
    blocks += rng.choice([0, 0, 5, 40]) if windows else 0
    return longest, Simulation(
        blocks,
        size,
        budget,
        running,
        windows=windows,
        slots=running + rng.choice([0, 1, 6]) if "state" in kind else 0,
        snapshot_blocks=None if kind == "state that cannot be copied" else rng.choice([0, 1, 3]),
        prefix_caching=rng.random() < 0.8,
        soft_limit=blocks // 3 if has_soft_limit else None,
        image_capacity=rng.choice([4, 13, 100]),
        tower_slices=rng.choice([1, 3, 9]),
        largest_whole_image=whole_image,
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", EVENTS)
def test_invariants_hold_and_every_request_ends(kind, seed, monkeypatch):
    for name, tokens in {"TEMPLATE_TAIL": 1, "QUESTION": 6, "LEAST_GAIN": 2}.items():
        monkeypatch.setattr(recurrent, name, tokens)  # to the scale of these prompts
    rng, seen = random.Random(seed), Counter()
    for _ in range(25):
        longest, simulation = random_simulation(rng, kind, has_soft_limit=seed % 2)
        scheduler = simulation.scheduler
        requests = [random_request(rng, longest, kind) for _ in range(20)]
        arrivals, aborted = list(requests), set()
        for _ in range(20_000):
            while arrivals and rng.random() < 0.4:
                scheduler.add(arrivals.pop())
            if (present := scheduler.running + scheduler.waiting) and rng.random() < 0.02:
                aborted.add(victim := rng.choice(scheduler.running * 3 + present))
                simulation.abort(victim)
            elif present:
                simulation.step()
            elif not arrivals:
                break
        assert all(request.finished or request in aborted for request in requests)
        assert all(pool.free == pool.size for pool in simulation.caches.pools)
        assert not any(entry.holders for entry in scheduler.encoder_cache.entries.values())
        assert not simulation.tower_run and not scheduler.encoder_cache.awaited
        seen.update(hits=scheduler.cache_hits, preemptions=scheduler.preemptions)
        seen.update(simulation.seen, aborts=len(aborted))
    assert set(+seen) == EVENTS[kind], "the load was too light to show anything"


def test_a_whole_image_waits_for_a_step_of_its_own_and_then_overruns_the_budget():
    simulation = Simulation(budget=6, largest_whole_image=10)
    stream = Scripted([1], answer=9)
    asking = Scripted([2, 2, *[IMAGE_TOKEN] * 10, 2], images=(image(2, 12, b"a"),))
    for request in (stream, asking):
        simulation.scheduler.add(request)
    chunks = [chunk for _ in range(4) for chunk in simulation.step()]
    assert [(c.start, c.end) for c in chunks if c.request is asking] == [(0, 2), (2, 12), (12, 13)]
    assert stream.computed == 4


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


@pytest.mark.parametrize(("blocks", "rows"), [(3, [3, 3]), (2, [2, 3])])
def test_drafts_take_only_the_tokens_and_blocks_that_nobody_needs(blocks, rows):
    simulation = Simulation(blocks, budget=6)
    guesser, late = Scripted([1, 1], answer=9, guessing=random.Random(0)), Scripted([2] * 3)
    simulation.scheduler.add(guesser)
    simulation.step()
    simulation.scheduler.add(late)
    assert [chunk.end - chunk.start for chunk in simulation.scheduler.schedule()] == rows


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
    ids, images = [0, *[IMAGE_TOKEN] * 10, 0], (image(1, 11, b"a"),)
    simulation.run(Scripted(ids, images=images), Scripted(ids, images=images))
    assert simulation.tower.encoded_images == 1


def with_picture(digest, *question, tokens=12):
    return Scripted([0, *[IMAGE_TOKEN] * tokens, *question], images=(image(1, 1 + tokens, digest),))


def test_every_step_of_a_long_tower_gives_a_stream_its_token_and_admits_text():
    simulation, stream = Simulation(tower_slices=9), Scripted([1], answer=30)
    for request in (stream, photo := with_picture(b"a", 1), text := Scripted([2] * 5)):
        simulation.scheduler.add(request)
    steps = [[chunk.request for chunk in simulation.step()] for _ in range(10)]
    assert steps == [[stream, text], *[[stream]] * 8, [stream, photo]]


def test_the_tower_stops_when_the_last_request_for_its_image_leaves():
    simulation = Simulation(tower_slices=9)
    simulation.scheduler.add(photo := with_picture(b"a", 1))
    simulation.step()
    simulation.abort(photo)
    assert simulation.seen["towers stopped"] == 1 and not simulation.tower.cache.entries


def test_questions_that_arrive_together_share_their_pictures_prefix():
    requests = [with_picture(b"a", question, tokens=30) for question in range(4)]
    Simulation(budget=8, tower_slices=3).run(*requests)
    assert [request.cached_tokens for request in requests] == [0, 28, 28, 28]


def test_a_window_resumes_where_all_that_it_sees_is_still_cached():
    simulation = Simulation(windows=[FULL, 8])
    simulation.run(first := Scripted(range(40)))
    simulation.pool.evict(simulation.caches.managers[1].key(first, 7))
    simulation.run(second := Scripted(range(40)))
    assert second.cached_tokens == 28


def test_a_prompt_resumes_from_the_longest_prefix_that_has_both_pages_and_a_snapshot():
    simulation, hits = Simulation(blocks=999, budget=512, slots=9), []
    for lost_block in (None, None, 160):
        if lost_block:
            simulation.pool.evict(simulation.caches.managers[0].key(hits[0], lost_block))
        simulation.run(request := Scripted([1] * 700))
        hits.append(request)
    assert [request.cached_tokens for request in hits] == [0, 700 - 12, 700 - 260]


def test_snapshots_follow_a_picture_a_shared_opening_and_an_answer():
    simulation = Simulation(blocks=999, budget=512, slots=9, image_capacity=99)
    questions = [with_picture(b"a", *[word] * 60, tokens=50) for word in (1, 2)]
    openings = [Scripted([3] * 70 + [word] * 60) for word in (1, 2, 4)]
    for request in (*questions, *openings, turn := Scripted([5] * 6, answer=60)):
        simulation.run(request)
    simulation.run(next_turn := Scripted([*turn.token_ids, 5]))
    assert [request.cached_tokens for request in questions] == [0, 48]
    assert [request.cached_tokens for request in openings] == [0, 0, 68]
    assert next_turn.cached_tokens == 64


def test_snapshots_and_pages_take_each_others_room_stalest_first():
    simulation, prompts = Simulation(blocks=60, budget=512, slots=1, snapshot_blocks=15), (1, 2, 3)
    for word in prompts:
        simulation.run(Scripted([word] * 43))
    again = [Scripted([word] * 43) for word in reversed(prompts)]
    for request in again:
        simulation.run(request)
    assert [request.cached_tokens for request in again] == [32, 32, 0]
    simulation.run(Scripted([4] * 239))  # it needs every block
    assert not simulation.scheduler.preemptions


def test_a_long_answer_keeps_only_its_latest_snapshot_and_evicts_no_others():
    simulation = Simulation(blocks=999, budget=512, slots=3, snapshot_blocks=0)
    for request in (Scripted([1] * 50), Scripted([2], answer=99), again := Scripted([1] * 50)):
        simulation.run(request)
    assert again.cached_tokens == 40


@pytest.mark.parametrize("seed", range(4))
def test_drafts_skip_no_snapshot_of_an_answer_and_never_fall_far_behind(seed):
    simulation = Simulation(blocks=999, block_size=16, slots=2)
    simulation.scheduler.add(turn := Scripted([5] * 6, answer=99, guessing=random.Random(seed)))
    while not turn.finished:
        length = len(turn.token_ids)
        (chunk,) = simulation.step()
        assert chunk.end == length or length - chunk.start <= 8
    simulation.run(next_turn := Scripted([*turn.token_ids, 5]))
    assert simulation.seen["rollbacks"] and next_turn.cached_tokens == 96


def test_the_most_urgent_requests_image_is_encoded_first():
    simulation = Simulation()
    photos = [with_picture(digest, 1, tokens=4) for digest in (b"a", b"b", b"c")]
    for photo in photos:
        simulation.scheduler.add(photo)
    assert [chunk.request for _ in range(4) for chunk in simulation.step()] == photos


def test_every_groups_tail_is_evicted_before_any_groups_head():
    simulation = Simulation(blocks=12, windows=[FULL, FULL])
    for request in (Scripted([1] * 24), Scripted([2] * 12), again := Scripted([1] * 24)):
        simulation.run(request)
    assert again.cached_tokens == 12


def test_a_failed_requests_snapshots_leave_with_its_pages():
    simulation = Simulation(slots=4)
    simulation.run(failed := Scripted([1] * 50))
    simulation.caches.forget(failed)
    assert [manager.longest_hit(failed, 12) for manager in simulation.caches.managers] == [0, 0]
