"""The budget for images, on its own and in a server."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from PIL import Image

from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.image_memory import ImageMemory
from support import puppet
from support.pictures import about, data_url, noise
from support.server import send_only, serving, wait_until

CHAT = "/v1/chat/completions"
USED = "aotpack:image_memory_bytes"
TINY, HELD = data_url(noise(8, 8)), data_url(noise(puppet.HELD_WIDTH, 8))


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends_and_the_budget_always_holds(seed):
    rng, memory, served = random.Random(seed), ImageMemory(100), []

    async def pause():
        for _ in range(rng.randrange(60)):
            await asyncio.sleep(0)
            assert 0 <= memory.used <= 100

    async def request():
        await pause()
        with memory.claim() as claim:
            memory.take(claim, rng.randrange(10))
            await pause()
            await memory.wait_for(claim, rng.randint(1, 90))
            await pause()
            memory.shrink(claim, rng.randint(0, claim.held))
            await pause()
        served.append(claim)

    async def main():
        tasks = [asyncio.create_task(request()) for _ in range(30)]
        for task in tasks[:5]:
            await pause()
            task.cancel()
        return await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 30)

    for end in asyncio.run(main()):
        assert end is None or isinstance(end, asyncio.CancelledError) or end.status_code == 429
    assert served and memory.used == 0


def test_small_requests_pass_a_large_one_and_cannot_starve_it():
    async def main():
        memory = ImageMemory(100)
        with ExitStack() as first, ExitStack() as rest:
            await memory.wait_for(first.enter_context(memory.claim()), 40)
            waits = [
                asyncio.create_task(memory.wait_for(rest.enter_context(memory.claim()), size))
                for size in (70, 20, 20)
            ]
            await asyncio.sleep(0)
            assert [wait.done() for wait in waits] == [False, True, False]
            first.close()
            await asyncio.sleep(0)
            assert [wait.done() for wait in waits] == [True, True, False]
            with pytest.raises(HttpError, match="--image-memory"):
                memory.take(rest.enter_context(memory.claim()), 11)

    asyncio.run(main())


@pytest.fixture(scope="module")
def narrow(package):
    """Seven tiny images become 840 KiB of tiles, and cutting one takes 660 KiB more."""
    flags = ("--image-memory", "4M", "--limit-mm-per-prompt", '{"image": 20}', "--threads", 1)
    flags += ("--max-num-seqs", 1)
    with serving(package("smolvlm"), *flags, command=puppet.command()) as server:
        yield server


def test_requests_wait_for_the_budget_and_then_run(narrow):
    body = about(*[TINY] * 7, temperature=0)
    expected = narrow.http.post(CHAT, json=body).json()["choices"]
    with ExitStack() as clients, ThreadPoolExecutor() as threads:
        for count in range(1, 5):
            clients.enter_context(send_only(narrow, body | {"cache_salt": "hold"}, CHAT))
            narrow.wait_for(running=1, waiting=count - 1)
        held = narrow.metric(USED)
        assert held == 4 * 7 * 10 * 64 * 64 * 3
        late = [threads.submit(narrow.http.post, CHAT, json=body) for _ in range(6)]
        wait_until(lambda: narrow.metric(USED) > held)  # by their files
        assert narrow.http.post("/tokenize", json={"prompt": "a"}).status_code == 200
        assert not any(each.done() for each in late)
        clients.close()
    assert [each.result().json()["choices"] for each in late] == [expected] * 6
    wait_until(lambda: narrow.metric(USED) == 0)


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
def test_what_could_never_fit_is_refused_at_once(narrow, path):
    for urls, words in (
        ([data_url(Image.new("L", (2000, 2000)))], "--image-memory"),
        ([TINY] * 21, "--limit-mm-per-prompt"),
        ([TINY, TINY[:150]], "unreadable PNG"),
    ):
        reply = narrow.http.post(path, json=about(*urls))
        assert reply.status_code == 400 and words in reply.text
    assert narrow.metric(USED) == 0


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
def test_work_for_a_client_that_has_gone_stops_within_one_image(narrow, path):
    before = narrow.log.count("Holding a picture")
    with send_only(narrow, about(*[HELD] * 5), path):
        wait_until(lambda: narrow.log.count("Holding a picture") == before + 1)
    assert narrow.http.post(CHAT, json=about(TINY)).status_code == 200
    assert narrow.metric(USED) > 0  # the image under way still counts
    puppet.release(narrow)
    wait_until(lambda: narrow.metric(USED) == 0)
    assert narrow.log.count("Holding a picture") == before + 1


def test_images_do_not_outlive_the_shutdown_timeout(package):
    with (
        serving(package("smolvlm"), "--shutdown-timeout", 0, command=puppet.command()) as server,
        send_only(server, about(*[HELD] * 20), CHAT),
    ):
        wait_until(lambda: "Holding a picture" in server.log)
        server.process.terminate()

        def has_ended():
            puppet.release(server)
            return server.process.poll() is not None

        wait_until(lambda: "Draining" in server.log)
        wait_until(has_ended)
        assert server.log.count("Holding a picture") <= 2 and "Traceback" not in server.log
