"""Compiles CUDA C++ with NVRTC, which comes with onnxruntime-gpu and needs no toolkit."""

import ctypes
import os
import sys
from collections.abc import Iterable
from ctypes import byref, c_char_p, c_size_t, c_void_p
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

_LIBRARY = "nvrtc64_130_0.dll" if sys.platform == "win32" else "libnvrtc.so.13"


@cache
def _load() -> ctypes.CDLL:
    """ONNX Runtime's `preload_dlls` finds NVRTC in its wheel, but NVRTC not its built-ins there."""
    for wheel in distributions(name="nvidia-cuda-nvrtc"):
        for file in wheel.files or ():
            if file.match("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(file.locate()))
    return ctypes.CDLL(_LIBRARY)


def compile_cubin(
    source: Path, capability: tuple[int, int], macros: Iterable[tuple[str, float]]
) -> bytes:
    nvrtc, program = _load(), c_void_p()

    def result(kind: str) -> bytes:
        size = c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.raw

    nvrtc.nvrtcCreateProgram(
        byref(program), source.read_bytes(), source.name.encode(), 0, None, None
    )
    try:
        options = [
            b"--gpu-architecture=sm_%d%d" % capability,
            b"--no-cache",  # which would be files in the user's home
            b"--include-path=" + os.fsencode(source.parent),
            *(f"--define-macro={name}={value!r}".encode() for name, value in macros),
        ]
        if nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*options)):
            log = result("ProgramLog").decode().rstrip("\0\n")
            raise RuntimeError(f"NVRTC cannot compile {source.name}: {log}")
        return result("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
