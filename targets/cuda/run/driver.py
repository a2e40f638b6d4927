"""What ONNX Runtime does not tell or do, asked of NVIDIA's driver."""

import ctypes
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import addressof, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aotpack.runtime.targets import Array
from aotpack.targets.bandwidth import copy_bandwidth
from aotpack.targets.cuda.run.nvrtc import compile_cubin

_CAPABILITY_ATTRIBUTES = (75, 76)  # major and minor
_NON_BLOCKING = 1  # a stream that does not wait for the default one
_COPIED_BYTES = 512 << 20  # ten times an H100's cache
_PINNED_FLOATS = 16 << 20  # the logits of 64 requests, with a vocabulary of 262,144
_RELAXED_CAPTURE = 2  # another thread, or the garbage collector, may free memory meanwhile
_MAY_START_EARLY, _HOPPER = 6, (9, 0)  # programmatic dependent launch, and the first GPU with it


class Call(NamedTuple):
    kernel: c_void_p
    grid: tuple[int, int, int]
    threads: int
    arguments: Sequence[Any]


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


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


class _Context:
    """The one that ONNX Runtime uses too. It and its kernels last as long as the process."""

    def __init__(self, index: int) -> None:
        device, self._handle, major, minor = c_int(), c_void_p(), c_int(), c_int()
        _call("cuDeviceGet", byref(device), index)
        _call("cuDevicePrimaryCtxRetain", byref(self._handle), device)
        for number, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
            _call("cuDeviceGetAttribute", byref(number), attribute, device)
        self.capability = major.value, minor.value

    def call(self, function: str, *arguments: Any) -> None:
        _call("cuCtxPushCurrent_v2", self._handle)
        try:
            _call(function, *arguments)
        finally:
            _call("cuCtxPopCurrent_v2", None)


_context_of = cache(_Context)


@cache
def _module_of(context: _Context, source: Path, macros: tuple[tuple[str, float], ...]) -> c_void_p:
    module, cubin = c_void_p(), compile_cubin(source, context.capability, macros)
    context.call("cuModuleLoadData", byref(module), cubin)
    return module


class Driver:
    """For one GPU, once `count_gpus` has found it. Its work runs in order on `stream`, which ONNX
    Runtime is given too. That is never destroyed, since a session uses it up to its very end."""

    def __init__(self, index: int) -> None:
        self._context = _context_of(index)
        self._call, self.capability = self._context.call, self._context.capability
        self.stream = c_void_p()
        self._call("cuStreamCreate", byref(self.stream), _NON_BLOCKING)
        self._lent: weakref.ref[Array] | None = None

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self.stream)

    def free_memory(self) -> int:
        return self.free_and_total_memory()[0]

    def free_and_total_memory(self) -> tuple[int, int]:
        free, total = c_size_t(), c_size_t()
        self._call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value

    def allocate(self, size: int) -> c_uint64:
        """An address on the device, whose memory is freed with the result."""
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(size))
        weakref.finalize(address, self._call, "cuMemFree_v2", c_uint64(address.value))
        return address

    def allocate_pinned(self, size: int) -> Any:
        """Bytes of the host that the GPU reads and writes directly."""
        address = c_void_p()
        self._call("cuMemAllocHost_v2", byref(address), c_size_t(size))
        pinned = (ctypes.c_char * size).from_address(address.value or 0)
        weakref.finalize(pinned, self._call, "cuMemFreeHost", address)
        return pinned

    def fill_with_zeros(self, address: int, size: int) -> None:
        self._call("cuMemsetD8Async", c_uint64(address), 0, c_size_t(size), self.stream)

    def copy(self, spans: Iterable[tuple[int, int, int]]) -> None:
        """Each is a source, a target and a size, on the device."""
        for source, target, size in spans:
            self._copy("DtoD", target, source, size)

    def write(self, address: int, array: Array) -> None:
        """The driver stages memory that is not pinned, so the array may change at once."""
        self._copy("HtoD", address, array.ctypes.data, array.nbytes)

    def read(self, address: int, shape: tuple[int, int]) -> Array:
        """Waits for the stream, and gives float32 from the device. The caller owns the result."""
        count = math.prod(shape)
        if 0 < count <= _PINNED_FLOATS and not (self._lent and self._lent() is not None):
            floats = np.frombuffer(self._pinned, np.float32, count)
            self._lent = weakref.ref(floats)  # which every view of it keeps alive
        else:
            floats = np.empty(count, np.float32)
        if count:
            self._copy("DtoH", floats.ctypes.data, address, floats.nbytes)
        self.wait()
        return floats.reshape(shape)

    def load_kernel(self, source: Path, name: str, macros: Mapping[str, float]) -> c_void_p:
        kernel, module = c_void_p(), _module_of(self._context, source, tuple(macros.items()))
        self._call("cuModuleGetFunction", byref(kernel), module, name.encode())
        return kernel

    def launch(self, call: Call, may_start_early: bool = False) -> None:
        """A kernel that may start early must itself wait for those before it."""
        config = _LaunchConfig(call.grid, (call.threads, 1, 1), 0, self.stream)
        if may_start_early and self.capability >= _HOPPER:
            config.attributes = ctypes.pointer(_LaunchAttribute(_MAY_START_EARLY, (1,)))
            config.attribute_count = 1
        addresses = (c_void_p * len(call.arguments))(*map(addressof, call.arguments))
        self._call("cuLaunchKernelEx", byref(config), call.kernel, addresses, None)

    def capture(self, calls: Iterable[Call]) -> Callable[[], None]:
        """What launches them all as one CUDA graph, in which each may start early."""
        graph, executable = c_void_p(), c_void_p()
        self._call("cuStreamBeginCapture_v2", self.stream, _RELAXED_CAPTURE)
        try:
            for call in calls:
                self.launch(call, may_start_early=True)
        finally:
            self._call("cuStreamEndCapture", self.stream, byref(graph))
        self._call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
        self._call("cuGraphDestroy", graph)
        replay = partial(self._call, "cuGraphLaunch", executable, self.stream)
        weakref.finalize(replay, self._call, "cuGraphExecDestroy", executable)
        return replay

    def bandwidth(self) -> float:
        size = min(_COPIED_BYTES, self.free_memory() // 4)
        source, target = self.allocate(size), self.allocate(size)

        def copy(passes: int) -> None:
            self.copy([(source.value, target.value, size)] * passes)
            self.wait()

        return copy_bandwidth(size, copy)

    def _copy(self, direction: str, target: int, source: int, size: int) -> None:
        places = c_uint64(target), c_uint64(source), c_size_t(size)
        self._call(f"cuMemcpy{direction}Async_v2", *places, self.stream)

    @cached_property
    def _pinned(self) -> Any:
        """A copy to it is several times as fast."""
        return self.allocate_pinned(4 * _PINNED_FLOATS)
