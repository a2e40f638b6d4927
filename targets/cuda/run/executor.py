"""Runs a package's ONNX programs, on a GPU or by the check route."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib.util import find_spec
from typing import NamedTuple, Protocol, cast

import onnxruntime as ort

from aotpack.runtime.errors import EngineError, PackageError, PluginError
from aotpack.runtime.package import Package
from aotpack.runtime.targets import Array, Draw, ExecutorOptions, how_to_install
from aotpack.targets.cuda.run.describe import cache_bytes_per_token, state_bytes
from aotpack.targets.cuda.run.driver import count_gpus
from aotpack.targets.cuda.run.gpu import Gpu, has_provider, open_gpu
from aotpack.targets.cuda.run.gpu_program import GpuProgram, Outputs
from aotpack.targets.cuda.run.refusals import AMPERE, require_runnable
from aotpack.targets.cuda.run.sampler import Sampler
from aotpack.targets.cuda.run.shapes import MAX_FLASH_HEAD_DIM, Pages
from aotpack.targets.cuda.run.steps import EXTRA_STATE_ROWS, Layer, State, Step, make_step
from aotpack.targets.cuda.run.warm_up import usual_steps
from aotpack.targets.executor_errors import allocating_cache, require_layout

LAYOUT_VERSION = 3

# While ONNX Runtime captures a graph, CUDA forbids every other thread to wait or to allocate.
_ONE_AT_A_TIME = threading.RLock()

logger = logging.getLogger("aotpack")


class Program(Protocol):
    input_names: list[str]

    def allocate(self, name: str, shape: Sequence[int], dtype: str) -> None:
        """Zeros for an input that stays from one step to the next."""

    def copy_row(self, names: Sequence[str], source: int, target: int) -> None:
        """Within each of those inputs."""

    def run(self, step: Step) -> list[Array]: ...


@contextmanager
def _turn(device: str | None) -> Iterator[None]:
    with nullcontext() if device == "cpu" else _ONE_AT_A_TIME:
        yield


class _LaunchedStep(NamedTuple):
    gpu: Gpu
    program: str
    outputs: Outputs
    tokens: Array

    def wait(self, rows: int) -> tuple[Array, list[int]]:
        with _running(self.program, self.gpu.name):
            logits = self.gpu.read_rows(self.outputs.buffers[0], rows)
        return logits, self.tokens.tolist()


class CudaExecutor:
    """ONNX Runtime's errors share no base but `Exception`, so that is what is caught here."""

    max_blocks: int | None = None
    max_slots: int | None = None
    can_copy_state = True

    def __init__(self, package: Package, options: ExecutorOptions) -> None:
        with _turn(options.device):
            self._load(package, options)

    def _load(self, package: Package, options: ExecutorOptions) -> None:
        ort.disable_telemetry_events()  # in case it was imported before its switch was set
        self._settings = settings = package.manifest["target_settings"]
        require_layout(package, settings["layout_version"], LAYOUT_VERSION)
        self._gpu = gpu = None if options.device == "cpu" else open_gpu(options.device)
        self.device = gpu.name if gpu else "cpu"
        if gpu:
            require_runnable(package, gpu)
            self._free_at_start = gpu.driver.free_memory()
        else:
            _announce_check_route()
        self._options = options
        self._package = package  # its mapping holds the weights
        self._specs = package.manifest["programs"]
        self._programs: dict[str, Program] = {}
        for name in self._specs:
            try:
                self._programs[name] = (
                    GpuProgram(package, name, gpu)
                    if gpu
                    else _check(package, name, options.threads)
                )
            except Exception as error:
                raise PackageError(
                    f"ONNX Runtime {ort.__version__} cannot load the {name} program of "
                    f"{package.name} on {self.device}: {error}"
                ) from None
        self._sampler = None
        if gpu and "decoder" in self._programs:
            self._sampler = _open_sampler(gpu, options.max_num_batched_tokens)
        self.can_launch = self._sampler is not None
        self.block_size: int = settings["block_size"]
        self.block_bytes = self.block_size * cache_bytes_per_token(settings)
        self.state_bytes = state_bytes(settings)
        self._states: dict[str, list[State]] = settings["states"]
        kept = {state["name"] for each in self._states.values() for state in each}
        kept.update(*(self._cache_shapes(name, 1) for name in self._specs))
        self._step_inputs = {
            name: [x for x in program.input_names if x not in kept]
            for name, program in self._programs.items()
        }
        self._pages = Pages(self.block_size, spare_block=0)

    @staticmethod
    def find_device() -> str | None:
        return "cuda" if has_provider() and count_gpus() else None

    def free_memory(self) -> int | None:
        return self._gpu.driver.free_memory() if self._gpu else None

    def memory_use(self) -> tuple[int, int]:
        assert self._gpu
        free, total = self._gpu.driver.free_and_total_memory()
        return total, self._free_at_start - free

    def bandwidth(self) -> float | None:
        with _turn(self.device):
            return self._gpu.driver.bandwidth() if self._gpu else None

    def allocate_cache(self, blocks: int) -> None:
        self._pages = Pages(self.block_size, blocks, self._most_prompt_rows())
        with (
            _turn(self.device),
            allocating_cache(blocks * self.block_bytes, self.device, Exception),
        ):
            for name, program in self._programs.items():
                for part, shape in self._cache_shapes(name, blocks + 1).items():
                    program.allocate(part, shape, self._settings["activations"])
        if self._gpu and "decoder" in self._programs:
            spec, names = self._specs["decoder"], self._step_inputs["decoder"]
            for step in usual_steps(spec, names, self._pages, self._options):
                self._run_step("decoder", step)

    def allocate_state(self, slots: int) -> None:
        with _turn(self.device), allocating_cache(slots * self.state_bytes, self.device, Exception):
            for name, program in self._programs.items():
                for state in self._states[name]:
                    shape = [slots + EXTRA_STATE_ROWS, *state["shape"]]
                    program.allocate(state["name"], shape, state["dtype"])

    def copy_state(self, source: int, target: int) -> None:
        for name, program in self._programs.items():
            if tables := [state["name"] for state in self._states[name]]:
                with _turn(self.device):
                    program.copy_row(tables, source + EXTRA_STATE_ROWS, target + EXTRA_STATE_ROWS)

    def run(self, program: str, inputs: Mapping[str, Array]) -> list[Array]:
        return self._run_step(program, self._make_step(program, inputs))

    def launch(
        self, program: str, inputs: Mapping[str, Array], draws: Sequence[Draw]
    ) -> _LaunchedStep:
        assert self._gpu and self._sampler
        step = self._make_step(program, inputs)
        with _running(program, self.device):
            outputs = cast(GpuProgram, self._programs[program]).start(step)
            logits = outputs.buffers[0]
            tokens = self._sampler.start(logits.data_ptr(), logits.shape()[1], draws)
        return _LaunchedStep(self._gpu, program, outputs, tokens)

    def close(self) -> None:
        with _turn(self.device):
            if self._gpu:
                with suppress(RuntimeError):  # a failed GPU runs nothing more
                    self._gpu.driver.wait()  # a step that nobody waited for still uses its buffers
            self._programs, self._sampler = {}, None

    def _make_step(self, program: str, inputs: Mapping[str, Array]) -> Step:
        return make_step(self._specs[program], inputs, self._step_inputs[program], self._pages)

    def _run_step(self, program: str, step: Step) -> list[Array]:
        with _running(program, self.device):
            return self._programs[program].run(step)

    def _most_prompt_rows(self) -> int:
        """Only FlashAttention does next to nothing for a request of padding. The other kernels
        copy a whole context for it, and a recurrent op a whole state."""
        layers: list[Layer] = self._settings["layers"].get("decoder", [])
        is_flash = all(layer["head_dim"] <= MAX_FLASH_HEAD_DIM for layer in layers)
        is_flash &= not self._gpu or self._gpu.driver.capability >= AMPERE
        return self._options.max_num_seqs if is_flash and not self.state_bytes else 0

    def _cache_shapes(self, program: str, blocks: int) -> dict[str, tuple[int, ...]]:
        layers: list[Layer] = self._settings["layers"][program]
        return {
            f"{part}.{layer['layer']}": (blocks, self.block_size, layer["heads"], layer["head_dim"])
            for layer in layers
            for part in ("keys", "values")
        }


@contextmanager
def _running(program: str, device: str) -> Iterator[None]:
    try:
        with _turn(device):
            yield
    except Exception as error:
        raise EngineError(f"the {program} program failed on {device}: {error}") from error


def _open_sampler(gpu: Gpu, most_draws: int) -> Sampler:
    try:
        return Sampler(gpu.driver, most_draws)
    except OSError as error:
        cure = how_to_install("aotpack[cuda]")
        raise PluginError(f"the cuda target needs NVRTC ({error}): {cure}") from None


def _announce_check_route() -> None:
    if not find_spec("onnx"):
        cure = how_to_install("aotpack[cuda]")
        raise PluginError(f"the cuda target's check route needs onnx: {cure}")
    logger.warning(
        "Running the cuda package by its check route, on the CPU with reference kernels."
    )


def _check(package: Package, name: str, threads: int) -> Program:
    from aotpack.targets.cuda.run.check_program import CheckProgram  # only this route needs onnx

    return CheckProgram(package, name, threads)
