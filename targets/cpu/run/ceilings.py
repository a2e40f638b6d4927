"""Measures the machine, with the work that native/ceilings.c offers."""

import ctypes
import time
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from aotpack.runtime.targets import Array
from aotpack.targets.cpu.run.memory import address, allocate

_LARGER_THAN_CACHES = 512 << 20
_PAGE_WORDS = 512
_READING_SECONDS = 0.1  # many time slices, so that a reading loses as many of them as the work does

# Kept between readings, since mapping it takes longer than a reading does.
_memories = WeakKeyDictionary[ctypes.CDLL, Array]()


def measure_ceilings(library: ctypes.CDLL, session: ctypes.c_void_p) -> tuple[float, float]:
    """The bytes, and the int8 operations, that a session's threads keep up for a second now."""
    if library not in _memories:
        _memories[library] = _distinct_pages(_LARGER_THAN_CACHES)
    memory = _memories[library]

    def read() -> int:
        library.aot_read_memory(session, address(memory), memory.size)
        return memory.size

    multiply = partial(library.aot_multiply_integers, session, 1 << 20)
    return sustained_rate(read), sustained_rate(multiply)


def sustained_rate(work: Callable[[], int]) -> float:
    """Not the best of several tries: on a shared machine, no workload runs at its best moment."""
    start, done = time.perf_counter(), work()
    while (seconds := time.perf_counter() - start) < _READING_SECONDS:
        done += work()
    return done / seconds


def _distinct_pages(size: int) -> Array:
    """A hypervisor may merge pages that are alike, and they would then be read from a cache."""
    memory = allocate(size)
    marks = memory.view(np.uint64)[::_PAGE_WORDS]
    marks[:] = np.arange(1, marks.size + 1)
    return memory
