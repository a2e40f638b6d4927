"""Everything that names CUDA: finding a GPU, opening a session on it, and its memory."""

import ctypes
import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import onnxruntime as ort

from aotpack.runtime.errors import OptionError, PackageError
from aotpack.runtime.targets import how_to_install

PROVIDER = "CUDAExecutionProvider"
ONNX_TYPES = {"float32": 1, "int32": 6, "float16": 10, "bfloat16": 16}
LOG_ERRORS_ONLY = 3
_OR_CHECK = "or pass --device cpu to run the package by its check route."

logger = logging.getLogger("aotpack")


def count_gpus() -> int:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def has_provider() -> bool:
    return PROVIDER in ort.get_available_providers()


def open_gpu(device: str | None) -> "Gpu":
    kind, _, index = (device or "cuda").partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise OptionError(f"--device {device} is none of cuda, cuda:N and cpu")
    if not has_provider():
        if sys.platform == "darwin":
            raise PackageError(f"macOS has no CUDA. Use a Linux host, {_OR_CHECK}")
        cure = how_to_install("aotpack[cuda]")
        raise PackageError(
            f"this onnxruntime has no CUDA support. Uninstall onnxruntime and {cure}, {_OR_CHECK}"
        )
    count = count_gpus()
    if not count:
        raise PackageError(f"there is no NVIDIA GPU here. Install NVIDIA's driver, {_OR_CHECK}")
    if int(index or 0) >= count:
        raise OptionError(f"--device {device} is past this host's last GPU, cuda:{count - 1}")
    ort.set_default_logger_severity(LOG_ERRORS_ONLY)  # or it warns of each session and each state
    with redirect_stdout(sys.stderr):  # it prints what it cannot load
        ort.preload_dlls()
    return Gpu(int(index or 0))


class Gpu:
    kind = "cuda"

    def __init__(self, index: int) -> None:
        self.index = index
        self.name = f"{self.kind}:{index}" if index else self.kind

    def open_session(self, model: bytes, options: Any, is_decoder: bool) -> Any:
        options.add_session_config_entry("ep.cuda.fpa_intb_gemm", "1")  # int8 on tensor cores
        # An arena grows by doubling, so weights or a cache in one could take twice their size.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        if not is_decoder:
            return self._session(model, options)
        exact = {"arena_extend_strategy": "kSameAsRequested"}
        try:
            return self._session(model, options, **exact, enable_cuda_graph=1)
        except ort.capi.onnxruntime_pybind11_state.Fail as error:
            session = self._session(model, options, **exact)
            logger.warning("Decoding without CUDA graphs, which were refused: %s", error)
            return session

    def allocate(self, shape: Sequence[int], dtype: str) -> Any:
        return ort.OrtValue.ortvalue_from_shape_and_type(
            list(shape), ONNX_TYPES[dtype], self.kind, self.index
        )

    def allocate_pages(self, session: Any, shape: Sequence[int], dtype: str) -> Any:
        """Zeros, since a kernel that loads whole tiles may multiply what it masks.

        They are the session's, because the process's own arena never gives memory back.
        """
        pages = session.create_ortvalue_from_shape_and_type(
            list(shape), ONNX_TYPES[dtype], self.kind, self.index
        )
        zeros = np.zeros(shape, np.float32 if dtype == "float32" else np.uint16)
        pages.update_inplace(
            ort.OrtValue.ortvalue_from_numpy_with_onnx_type(zeros, ONNX_TYPES[dtype])
        )
        return pages

    def bind_rows(self, binding: Any, name: str, buffer: Any, rows: int) -> None:
        """Makes the first rows of a float32 buffer an output."""
        shape = [rows, buffer.shape()[1]]
        binding.bind_output(name, self.kind, self.index, np.float32, shape, buffer.data_ptr())

    def _session(self, model: bytes, options: Any, **settings: str | int) -> Any:
        settings |= {
            "device_id": self.index,
            "use_tf32": 0,  # routers are float32 for a reason
            "enable_skip_layer_norm_strict_mode": 1,  # sums squares in float32
        }
        session = ort.InferenceSession(model, options, [(PROVIDER, settings)], enable_fallback=0)
        if PROVIDER not in session.get_providers():
            raise RuntimeError("its CUDA libraries did not load")
        return session
