"""The sampling kernel against the runtime's numpy: on a GPU, and emulated on the host."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

from aotpack.targets.cuda.run.executor import CudaExecutor
from aotpack.targets.cuda.run.gpu import open_gpu
from aotpack.targets.cuda.run.sampler import Sampler
from support.draws import WIDTHS, check_draws, check_rows_that_are_not_finite

MOST_DRAWS = 512
ON_A_GPU = [
    pytest.mark.device,
    pytest.mark.skipif(not CudaExecutor.find_device(), reason="no NVIDIA GPU"),
]
EMULATED = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")]


class EmulatingDriver:
    allocate_pinned = bytearray

    def __init__(self, folder):
        self._library = folder / "sampler.so"

    def load_kernel(self, source, name):
        # A fortified longjmp refuses to change stacks.
        flags = ["-O2", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-I", source.parent]
        emulator = Path(__file__).with_name("emulated_sampler.cpp")
        subprocess.run(["g++", *flags, emulator, "-o", self._library], check=True)
        return ctypes.CDLL(self._library).launch

    def launch(self, kernel, blocks, threads, arguments):
        kernel(blocks, (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments)))


def emulated(folder):
    sampler = Sampler(EmulatingDriver(folder), MOST_DRAWS)
    return lambda logits, draws: sampler.start(logits.ctypes.data, logits.shape[1], draws).tolist()


def on_a_gpu(folder):
    gpu = open_gpu("cuda")
    sampler = Sampler(gpu.driver, MOST_DRAWS)

    def sample(logits, draws):
        buffer = gpu.allocate(logits.shape, "float32")
        gpu.driver.write(buffer.data_ptr(), logits)
        tokens = sampler.start(buffer.data_ptr(), logits.shape[1], draws)
        gpu.driver.wait()
        return tokens.tolist()

    return sample


@pytest.fixture(
    scope="module",
    params=[pytest.param(emulated, marks=EMULATED), pytest.param(on_a_gpu, marks=ON_A_GPU)],
)
def sample(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("sampler"))


@pytest.mark.parametrize("width", [*WIDTHS, 151_936])
def test_the_kernel_draws_what_numpy_does(width, sample):
    check_draws(sample, width)


def test_a_row_that_is_not_finite_gets_no_token(sample):
    check_rows_that_are_not_finite(sample)
