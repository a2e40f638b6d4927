"""Holds one engine loaded for stream_gap.py.

usage: stream_gap_worker.py SOURCE ENGINE:FORMAT FOLDER
Each turn is a line "WIDTHxHEIGHT TOKENS SEED".
"""

import base64
import io
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np
from engines import Aotpack
from PIL import Image
from workers import answer_questions, engine_of

WARM_UP_TOKENS = 4


def photo_message(pixels: np.ndarray) -> list[dict[str, Any]]:
    """A JPEG, so that decoding it counts too."""
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return [{"role": "user", "content": parts}]


def longest_gap(engine: Aotpack, request: Callable[[], object]) -> tuple[float, float]:
    """Of a stream, while another thread makes the request, and how long that request took."""
    stream = engine.llm.stream("Once upon a time", engine.params(max_tokens=4000))
    times: list[float] = []
    other: Future[object] | None = None
    with closing(stream), ThreadPoolExecutor(1) as client:
        for count, _ in enumerate(stream):
            if count >= WARM_UP_TOKENS:
                times.append(time.perf_counter())
                if other and other.done():
                    other.result()
                    return float(np.diff(times).max()), times[-1] - times[0]
                other = other or client.submit(request)
    raise SystemExit("the stream ended before the other request did")


def load(source: str, name: str, folder: str) -> Callable[[str], Any]:
    _, form, path = engine_of(name, folder)
    engine = Aotpack(source, form, path)
    first_token = engine.params(max_tokens=1)

    def measure(question: str) -> dict[str, float]:
        size, tokens, seed = question.split()
        width, height = map(int, size.split("x"))
        random = np.random.default_rng(int(seed))  # new each turn, so that no cache can help
        text = random.integers(1000, 9000, int(tokens)).tolist()
        photo = photo_message(random.integers(0, 256, (height, width, 3), np.uint8))
        text_gap, _ = longest_gap(engine, lambda: engine.llm.generate(text, first_token))
        photo_gap, wait = longest_gap(engine, lambda: engine.llm.chat(photo, first_token))
        return {"text": text_gap, "photo": photo_gap, "wait": wait}

    return measure


if __name__ == "__main__":
    answer_questions(load)
