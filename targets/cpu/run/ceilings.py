"""Measures the machine, with the work that native/ceilings.c offers."""

import ctypes
import time
from collections.abc import Callable
from functools import partial

from aotpack.targets.cpu.run.memory import address, allocate

_LARGER_THAN_CACHES = 512 << 20


def measure_ceilings(library: ctypes.CDLL, session: ctypes.c_void_p) -> tuple[float, float]:
    """The most bytes, and the most int8 operations, that a session's threads manage in a second."""
    memory = allocate(_LARGER_THAN_CACHES)
    memory[:] = 1

    def read() -> int:
        library.aot_read_memory(session, address(memory), memory.size)
        return memory.size

    return _best_rate(read), _best_rate(partial(library.aot_multiply_integers, session, 1 << 20))


def _best_rate(work: Callable[[], int]) -> float:
    def rate() -> float:
        start = time.perf_counter()
        return work() / (time.perf_counter() - start)

    return max(rate() for _ in range(10))
