"""What ONNX Runtime does not tell or do, asked of NVIDIA's driver."""

import ctypes
import math
import sys
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache, cached_property
from typing import Any

import numpy as np

from aotpack.runtime.targets import Array

_CAPABILITY_ATTRIBUTES = (75, 76)  # major and minor
_COPIED_BYTES = 512 << 20  # ten times an H100's cache
_PINNED_FLOATS = 16 << 20  # the logits of 64 requests, with a vocabulary of 262,144
_COPIES, _ROUNDS = 8, 5


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if code := getattr(_library(), function)(*arguments):
        reason = c_char_p()
        _library().cuGetErrorString(code, byref(reason))
        raise RuntimeError(f"{function} failed: {(reason.value or b'').decode()} ({code})")


def count_gpus() -> int:
    count = c_int()
    try:
        _call("cuInit", 0)
        _call("cuDeviceGetCount", byref(count))
    except (OSError, RuntimeError):
        return 0
    return count.value


class Driver:
    """For one GPU, once `count_gpus` has found it."""

    def __init__(self, index: int) -> None:
        self._device = c_int()
        _call("cuDeviceGet", byref(self._device), index)
        self._lent: weakref.ref[Array] | None = None

    def capability(self) -> tuple[int, int]:
        major, minor = c_int(), c_int()
        for number, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
            _call("cuDeviceGetAttribute", byref(number), attribute, self._device)
        return major.value, minor.value

    def free_memory(self) -> int:
        free, total = c_size_t(), c_size_t()
        with _context_of(self._device):
            _call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value

    def fill_with_zeros(self, address: int, size: int) -> None:
        with _context_of(self._device):
            _call("cuMemsetD8_v2", c_uint64(address), 0, c_size_t(size))
            _call("cuCtxSynchronize")

    def copy(self, spans: Iterable[tuple[int, int, int]]) -> None:
        """Each is a source, a target and a size, on the device.

        ONNX Runtime's stream and these copies do not wait for each other, so the host waits.
        """
        with _context_of(self._device):
            _call("cuCtxSynchronize")
            for source, target, size in spans:
                _call("cuMemcpyDtoD_v2", c_uint64(target), c_uint64(source), c_size_t(size))
            _call("cuCtxSynchronize")

    def bandwidth(self) -> float:
        """Bytes read plus bytes written in a second, by the fastest round of large copies."""
        size = min(_COPIED_BYTES, self.free_memory() // 4)
        source, copy, seconds = c_uint64(), c_uint64(), []
        with _context_of(self._device), ExitStack() as buffers:
            for address in (source, copy):
                _call("cuMemAlloc_v2", byref(address), c_size_t(size))
                buffers.callback(_call, "cuMemFree_v2", address)
            for _ in range(_ROUNDS):
                start = time.perf_counter()
                for _ in range(_COPIES):
                    _call("cuMemcpyDtoD_v2", copy, source, c_size_t(size))
                _call("cuCtxSynchronize")
                seconds.append(time.perf_counter() - start)
        return 2 * size * _COPIES / min(seconds)

    def read(self, address: int, shape: tuple[int, int]) -> Array:
        """Float32 from the device. The caller owns the result."""
        count = math.prod(shape)
        if count <= _PINNED_FLOATS and not (self._lent and self._lent() is not None):
            floats = np.frombuffer(self._pinned, np.float32, count)
            self._lent = weakref.ref(floats)  # which every view of it keeps alive
        else:
            floats = np.empty(count, np.float32)
        with _context_of(self._device):
            _call(
                "cuMemcpyDtoH_v2",
                c_void_p(floats.ctypes.data),
                c_uint64(address),
                c_size_t(floats.nbytes),
            )
        return floats.reshape(shape)

    @cached_property
    def _pinned(self) -> Any:
        """Host memory that the GPU writes to directly, and so several times as fast."""
        kind, address = ctypes.c_float * _PINNED_FLOATS, c_void_p()
        with _context_of(self._device):
            _call("cuMemAllocHost_v2", byref(address), c_size_t(ctypes.sizeof(kind)))
        pinned = kind.from_address(address.value or 0)
        weakref.finalize(pinned, _free_pinned, self._device, address)
        return pinned


def _free_pinned(device: c_int, address: c_void_p) -> None:
    with _context_of(device):
        _call("cuMemFreeHost", address)


@contextmanager
def _context_of(device: c_int) -> Iterator[None]:
    """The one that ONNX Runtime uses too, for the calling thread."""
    context = c_void_p()
    with ExitStack() as undo:
        _call("cuDevicePrimaryCtxRetain", byref(context), device)
        undo.callback(_call, "cuDevicePrimaryCtxRelease_v2", device)
        _call("cuCtxPushCurrent_v2", context)
        undo.callback(_call, "cuCtxPopCurrent_v2", byref(c_void_p()))
        yield
