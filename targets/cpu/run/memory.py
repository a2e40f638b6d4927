"""The memory that the host gives to native code."""

import ctypes
import mmap
from contextlib import suppress

import numpy as np

from aotpack.runtime.host import anonymous_memory
from aotpack.runtime.targets import Array


def allocate(size: int) -> Array:
    """Aligned zeros, which take up memory only once they are touched."""
    memory = anonymous_memory(size)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def address(matrix: Array) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(matrix.data))  # the quicker way
    except (TypeError, ValueError):  # it is read-only, or empty
        return int(matrix.ctypes.data)
