"""Measures a device's memory bandwidth, for `aotpack bench`."""

import time
from collections.abc import Callable

_PASSES, _ROUNDS = 8, 5


def copy_bandwidth(size: int, copy: Callable[[int], None]) -> float:
    """Bytes read plus bytes written in a second, in the fastest round. `copy(passes)` reads and
    writes `size` bytes so many times, and waits for the device."""
    seconds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        copy(_PASSES)
        seconds.append(time.perf_counter() - start)
    return 2 * size * _PASSES / min(seconds)
