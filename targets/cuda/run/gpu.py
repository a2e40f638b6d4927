"""Finding a GPU, opening a session on it, and its memory."""

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import onnxruntime as ort

from aotpack.runtime.errors import OptionError, PackageError
from aotpack.runtime.targets import Array, how_to_install
from aotpack.targets.cuda.run.driver import Driver, count_gpus

PROVIDER = "CUDAExecutionProvider"
ONNX_TYPES = {"float32": 1, "int32": 6, "float16": 10, "bfloat16": 16}
LOG_ERRORS_ONLY = 3
_ALIGNMENT = 256  # as the driver aligns what it allocates
_SESSION_CONFIG = {
    "ep.cuda.fpa_intb_gemm": "1",  # int8 and int4 on tensor cores
    # It would move a bias into its product, which those kernels then refuse.
    "optimization.disable_specified_optimizers": "MatMulNBitsFusion",
    # It would check the block tables that the engine has just made, with two kernels in each layer.
    "session.paged_attention.skip_input_sanitizer": "1",
    # An arena grows by doubling, so weights in one could take twice their size.
    "session.use_device_allocator_for_initializers": "1",
}
_OR_CHECK = "or pass --device cpu to run the package by its check route."

logger = logging.getLogger("aotpack")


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

    @cached_property
    def driver(self) -> Driver:
        return Driver(self.index)

    def open_session(self, model: bytes, options: Any, is_decoder: bool) -> tuple[Any, bool]:
        """The session, and whether it captures CUDA graphs."""
        for key, value in _SESSION_CONFIG.items():
            options.add_session_config_entry(key, value)
        options.enable_mem_pattern = False  # it would keep one more block for each new length
        if not is_decoder:
            return self._session(model, options), False
        exact = {"arena_extend_strategy": "kSameAsRequested"}  # since the cache is in the arena
        try:
            return self._session(model, options, **exact, enable_cuda_graph=1), True
        except ort.capi.onnxruntime_pybind11_state.Fail as error:
            session = self._session(model, options, **exact)
            logger.warning("Decoding without CUDA graphs, which were refused: %s", error)
            return session, False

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
        self.driver.fill_with_zeros(pages.data_ptr(), pages.tensor_size_in_bytes())
        return pages

    def copy_row(self, tables: Sequence[Any], source: int, target: int) -> None:
        """In each table, which stays at the address that CUDA graphs were captured with."""
        rows = ((x.data_ptr(), x.tensor_size_in_bytes() // x.shape()[0]) for x in tables)
        self.driver.copy((at + source * size, at + target * size, size) for at, size in rows)

    def allocate_parts(self, sizes: Mapping[str, int]) -> tuple[Any, dict[str, int]]:
        """Zeros, which last as long as the first result, and the address of each part."""
        offsets, total = _aligned(sizes)
        memory = self.driver.allocate(total)
        self.driver.fill_with_zeros(memory.value, total)
        return memory, {name: memory.value + offset for name, offset in offsets.items()}

    def place_inputs(
        self, arrays: Mapping[str, Array]
    ) -> tuple[dict[str, int], Callable[[Mapping[str, Array]], None]]:
        """Fixed addresses for inputs like these, and what fills them all in one copy."""
        offsets, total = _aligned({name: array.nbytes for name, array in arrays.items()})
        staged = np.zeros(total // 4, np.int32)
        buffer = self.allocate(staged.shape, "int32")
        views = {
            name: np.ndarray(array.shape, array.dtype, staged.data, offsets[name])
            for name, array in arrays.items()
        }

        def fill(arrays: Mapping[str, Array]) -> None:
            for name, view in views.items():
                view[...] = arrays[name]
            self.driver.write(buffer.data_ptr(), staged)

        return {name: buffer.data_ptr() + offset for name, offset in offsets.items()}, fill

    def bind_inputs(
        self, binding: Any, arrays: Mapping[str, Array]
    ) -> Callable[[Mapping[str, Array]], None]:
        addresses, fill = self.place_inputs(arrays)
        for name, x in arrays.items():
            binding.bind_input(name, self.kind, self.index, x.dtype, x.shape, addresses[name])
        return fill

    def bind_rows(self, binding: Any, name: str, buffer: Any, rows: int) -> None:
        """Makes the first rows of a float32 buffer an output."""
        shape = [rows, buffer.shape()[1]]
        binding.bind_output(name, self.kind, self.index, np.float32, shape, buffer.data_ptr())

    def read_rows(self, buffer: Any, rows: int) -> Array:
        """The first rows of a float32 buffer, on the host, once all that was started has run."""
        return self.driver.read(buffer.data_ptr(), (rows, buffer.shape()[1]))

    def _session(self, model: bytes, options: Any, **settings: str | int) -> Any:
        settings |= {"device_id": self.index, "use_tf32": 0}  # routers are float32 for a reason
        settings["user_compute_stream"] = str(self.driver.stream.value)
        session = ort.InferenceSession(model, options, [(PROVIDER, settings)], enable_fallback=0)
        if PROVIDER not in session.get_providers():
            raise RuntimeError("its CUDA libraries did not load")
        return session


def _aligned(sizes: Mapping[str, int]) -> tuple[dict[str, int], int]:
    """The offset of each part, and their whole size."""
    *offsets, total = accumulate((size + -size % _ALIGNMENT for size in sizes.values()), initial=0)
    return dict(zip(sizes, offsets, strict=True)), total
