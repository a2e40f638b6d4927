"""Tiny, huge, broken and abandoned images at once, against the documented budget."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from support.pictures import about, data_url, noise, saved
from support.reference import SMOLVLM
from support.server import send_only, serving, wait_until

CHAT = "/v1/chat/completions"
BESIDE_THE_BUDGET = 64  # MiB, for bodies, threads and the cache


def huge_images(side):
    """Files of a few kilobytes, by each way through the decoder."""
    turned = Image.Exif()
    turned[0x0112] = 6
    colour, half = Image.new("RGB", (side, side), "teal"), (side // 2, side // 2)
    files = [
        saved(colour, exif=turned, compress_level=1),
        saved(Image.new("LA", (side, side), (9, 99))),
        saved(colour, "JPEG", progressive=True, subsampling=0),
        saved(colour.resize(half), "WEBP", lossless=True, method=0),
        saved(Image.new("F", half, 0.5), "TIFF", compression="tiff_deflate"),
    ]
    return [data_url(file) for file in files], data_url(files[0][:-2000])


def soak(server, side, requests, patient_share):
    tiny, (huge, broken) = data_url(noise(8, 8)), huge_images(side)

    def act(number):
        rng = random.Random(number)
        urls, status = rng.choice(
            [([tiny] * 7, 200), ([tiny, rng.choice(huge)], 200), ([tiny, broken], 400)]
        )
        if rng.random() > patient_share:
            body = about(*rng.choice([urls, rng.choices(huge, k=7)]), stream=rng.random() < 0.5)
            with send_only(server, body, CHAT):
                time.sleep(rng.random() * 2)
            return "left"
        reply = server.http.post(CHAT, json=about(*urls), timeout=900)
        assert reply.status_code in (status, 429), reply.text
        return reply.status_code

    # The workspaces and the cache are not in the budget, and grow at their first use.
    server.http.post(CHAT, json=about(*[tiny] * 7), timeout=900).raise_for_status()
    with server.memory_growth() as growth, ThreadPoolExecutor(24) as clients:
        ends = Counter(clients.map(act, range(requests)))
        wait_until(server.is_idle)
    print(f"{ends}; the peak was {growth.peak:.0f} MiB above the start")
    assert ends[200] and ends[400] and ends["left"]
    assert "ERROR" not in server.log
    return growth.peak


def test_image_soak(package):
    with serving(package("smolvlm"), "--threads", 1, "--image-memory", "192M") as server:
        assert soak(server, side=4000, requests=90, patient_share=0.6) < 192 + BESIDE_THE_BUDGET
        wait_until(lambda: server.metric("aotpack:image_memory_bytes") == 0)


@pytest.mark.slow
def test_image_soak_of_a_real_model_with_the_default_budget(package):
    with serving(package(SMOLVLM, "int8"), "--kv-cache-memory", "256M") as server:
        assert soak(server, side=7000, requests=120, patient_share=0.3) < 1024 + BESIDE_THE_BUDGET
        wait_until(lambda: server.metric("aotpack:image_memory_bytes") == 0)
