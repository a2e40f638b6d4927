"""The host in a GPU's place: ONNX Runtime's CPU provider, and our kernels compiled by g++."""

import ctypes
import functools
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import pytest

from aotpack.targets.cuda.run.executor import CudaExecutor
from aotpack.targets.cuda.run.gpu import Gpu, open_gpu, ort


class CapturingSession(ort.InferenceSession):
    """As the CUDA provider does, it runs a graph three times when it first meets its number."""

    met = frozenset(["-1"])

    def run_with_iobinding(self, binding, options):
        number = options.get_run_config_entry("gpu_graph_id")
        for _ in range(1 if number in self.met else 3):
            super().run_with_iobinding(binding, options)
        self.met |= {number}


class HostDriver:
    capability = 9, 0
    allocate_pinned = bytearray

    def allocate(self, size):
        memory = np.full(size + 256, 0xFF, np.uint8)  # which as floats are NaNs
        return SimpleNamespace(value=memory.ctypes.data + -memory.ctypes.data % 256, memory=memory)

    def free_memory(self):
        return 1 << 30

    def wait(self):
        pass

    def fill_with_zeros(self, address, size):
        ctypes.memset(address, 0, size)

    def copy(self, spans):
        for source, target, size in spans:
            ctypes.memmove(target, source, size)

    def write(self, address, array):
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def read(self, address, shape):
        floats = np.empty(shape, np.float32)
        ctypes.memmove(floats.ctypes.data, address, floats.nbytes)
        return floats

    def load_kernel(self, source, name, macros):
        return _compiled(source, name, tuple(macros.items()))

    def launch(self, call):
        addresses = map(ctypes.addressof, call.arguments)
        call.kernel(*call.grid, (ctypes.c_void_p * len(call.arguments))(*addresses))

    def capture(self, calls):
        return lambda: [self.launch(call) for call in calls]


class Host(Gpu):
    kind = "cpu"
    driver = HostDriver()

    def open_session(self, model, options, is_decoder):
        return CapturingSession(model, options, ["CPUExecutionProvider"]), True


# For a fixture's `params`: each opens a `Gpu`.
EMULATED_AND_REAL = [
    pytest.param(
        lambda: Host(0),
        id="emulated",
        marks=[pytest.mark.slow, pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")],
    ),
    pytest.param(
        lambda: open_gpu("cuda"),
        id="on_a_gpu",
        marks=[
            pytest.mark.device,
            pytest.mark.skipif(not CudaExecutor.find_device(), reason="no NVIDIA GPU"),
        ],
    ),
]


@functools.cache
def _compiled(source, name, macros):
    macros += ("SOURCE", f'"{source}"'), ("KERNEL", name)
    # A fortified longjmp refuses to change stacks.
    flags = ["-O2", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing"]
    flags += (f"-D{macro}={value}" for macro, value in macros)
    with TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        emulator = Path(__file__).with_name("threads.cpp")
        subprocess.run(["g++", *flags, emulator, "-o", library], check=True)
        return ctypes.CDLL(library).launch
