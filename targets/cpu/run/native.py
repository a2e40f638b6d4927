"""native/abi.h, for ctypes."""

import ctypes
import functools
import os
import struct
import sys
import tempfile
from ctypes import POINTER, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from aotpack.runtime.errors import PackageError
from aotpack.runtime.package.cache import cached_library

ABI_VERSION = 1
CAN_SAMPLE, CAN_PROBE, CAN_PAUSE = 1 << 2, 1 << 3, 1 << 4
Pause = ctypes.CFUNCTYPE(c_uint64)

# What each step passes is packed as bytes. A step leaves the CPU's caches cold, and then ctypes'
# structures cost several times more.
TENSOR = struct.Struct("=Qqq")
CALL = struct.Struct("=IIQQQQQ")
DRAW = struct.Struct("=QIIIfff")


class Info(ctypes.Structure):
    _fields_ = (("size", c_uint32), ("abi_version", c_uint32), ("capabilities", c_uint64))


class Options(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("threads", c_uint32),
        ("weights", c_void_p),
        ("weights_bytes", c_uint64),
    )


_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "aot_describe": (POINTER(Info), []),
    "aot_host_has": (c_int, [c_char_p]),
    "aot_agrees_with": (c_int, [c_void_p]),
    "aot_open": (c_char_p, [POINTER(Options), POINTER(c_void_p)]),
    "aot_workspace_bytes": (c_uint64, [c_uint32, c_uint64]),
    "aot_run": (c_char_p, [c_void_p, c_char_p]),
    "aot_run_with_pauses": (c_char_p, [c_void_p, c_char_p, Pause]),
    "aot_read_memory": (None, [c_void_p, c_void_p, c_uint64]),
    "aot_multiply_integers": (c_uint64, [c_void_p, c_uint64]),
    "aot_sample": (c_char_p, [c_void_p, c_char_p, c_char_p, c_uint64, c_void_p]),
    "aot_close": (None, [c_void_p]),
}


def check_abi(version: int) -> None:
    if version > ABI_VERSION:
        raise PackageError(
            f"the package's native code has ABI version {version}, and this runtime calls up to "
            f"version {ABI_VERSION}. Upgrade aotpack, or build the package again with this one."
        )


@functools.cache  # ctypes never unloads a library, so none is loaded twice
def load(code: bytes) -> ctypes.CDLL:
    """Calls to the library release the GIL."""
    try:
        library = _load_from_memory(code) if _can_load_from_memory() else _load_from_file(code)
    except OSError as error:
        raise PackageError(f"cannot load the package's native code: {error}") from None
    for name, (result, arguments) in _FUNCTIONS.items():
        if function := getattr(library, name, None):  # an older library lacks some
            function.restype, function.argtypes = result, arguments
    check_abi(library.aot_describe().contents.abi_version)
    return library


def _can_load_from_memory() -> bool:
    return hasattr(os, "memfd_create") and Path("/proc/self/fd").is_dir()


def _load_from_memory(code: bytes) -> ctypes.CDLL:
    # It stays open: the loader knows a library by its path, and a closed number would be reused.
    descriptor = os.memfd_create("aotpack")
    with os.fdopen(descriptor, "wb", closefd=False) as file:
        file.write(code)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def _load_from_file(code: bytes) -> ctypes.CDLL:
    if sys.platform == "win32":
        return ctypes.CDLL(str(cached_library(code)))
    with tempfile.NamedTemporaryFile(prefix="aotpack-") as file:
        file.write(code)
        file.flush()
        return ctypes.CDLL(file.name)
