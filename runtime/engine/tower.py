"""Runs the vision tower between steps, a slice of time at once, so that decoding goes on."""

import time
from collections.abc import Callable, Mapping

import numpy as np

from aotpack.runtime.engine.encoder_cache import EncoderCache, Entry
from aotpack.runtime.engine.request import Request
from aotpack.runtime.errors import PackageError
from aotpack.runtime.targets import Array, PausedRun

IDLE_SECONDS = 0.05  # between looks at new requests and aborts, when no other request runs
LEAST_SHARE, MOST_SHARE = 0.5, 4  # of the time of the step before


def time_slice(step_seconds: float, tokens: int, token_budget: int) -> float:
    """The time that the step's unused tokens would have taken, within bounds.

    So a stream waits about as long for a picture as for another's text, or less, on any machine.
    """
    if not tokens:
        return IDLE_SECONDS
    return step_seconds * min(max((token_budget - tokens) / tokens, LEAST_SHARE), MOST_SHARE)


class Tower:
    """One image or tile is in progress at a time, which bounds its memory."""

    def __init__(
        self, cache: EncoderCache, begin: Callable[[Mapping[str, Array]], PausedRun]
    ) -> None:
        self.cache = cache
        self.encoded_images = 0
        self._begin = begin
        self._current: tuple[Entry, PausedRun] | None = None

    def run(self, seconds: float) -> dict[Request, Exception]:
        """Works on the awaited images for about that long. Returns the requests that it failed."""
        self.drop_unwanted()
        deadline = time.monotonic() + seconds
        while self.cache.awaited:
            entry = self._current[0] if self._current else self.cache.most_urgent()
            try:
                self._work_on(entry, deadline)
            except PackageError:
                raise  # this image is not at fault
            except Exception as error:
                self.close()
                return {request: error for request, _ in entry.holders}
            if self._current or time.monotonic() >= deadline:
                break
        return {}

    def drop_unwanted(self) -> None:
        if self._current and not self._current[0].holders:
            self.close()

    def close(self) -> None:
        if self._current:
            self._current[1].cancel()
            self._current = None

    def _work_on(self, entry: Entry, deadline: float) -> None:
        if not self._current:
            _, image = entry.first_holder()
            self._current = entry, self._begin(image.tower_inputs())
        if (outputs := self._current[1].resume(max(0, deadline - time.monotonic()))) is not None:
            self._current = None
            self.cache.fill(entry, np.hstack(outputs))
            self.encoded_images += 1
