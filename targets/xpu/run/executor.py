"""Compiles a package's IR for the device, and runs it."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import openvino as ov

from aotpack.runtime.errors import OptionError, PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.replay import has_experts
from aotpack.runtime.targets import Array, Draw, ExecutorOptions
from aotpack.targets.executor_errors import allocating_cache, require_layout
from aotpack.targets.xpu.run.bandwidth import measure_bandwidth
from aotpack.targets.xpu.run.call import Call
from aotpack.targets.xpu.run.inputs import EXTRA_STATE_ROWS
from aotpack.targets.xpu.run.ir import read_model
from aotpack.targets.xpu.run.program import Program, total_bytes

LAYOUT_VERSION = 2
NO_F32_EXPERTS = "OpenVINO runs no float32 experts on a GPU"
_PLAIN_BLOCK_SIZE = 16  # where no PagedAttention sets one

logger = logging.getLogger("aotpack")


class XpuExecutor:
    max_blocks: int | None = None
    max_slots: int | None = None
    can_copy_state = can_launch = can_pause = True

    def __init__(self, package: Package, options: ExecutorOptions) -> None:
        settings = package.manifest["target_settings"]
        require_layout(package, settings["layout_version"], LAYOUT_VERSION)
        self._package = package  # its mapping holds the weights
        self._core = ov.Core()
        self.device = _choose_device(self._core, options.device)
        if self.device != "cpu" and (refusal := gpu_refusal(self._core, self.device, package)):
            raise PackageError(
                f"{package.name} cannot run on {self.device}: {refusal}, or pass --device cpu."
            )
        self._properties = _properties(self.device, settings["precision"], options.threads)
        self._programs: dict[str, Program] = {}
        for name, spec in package.manifest["programs"].items():
            try:
                compiled = self._compile(read_model(self._core, package, name))
            except (RuntimeError, SyntaxError) as error:  # the latter is the XML parser's
                raise PackageError(
                    f"OpenVINO {ov.get_version()} cannot load the {name} program of "
                    f"{package.name} (built with {settings['openvino']}) on {self.device}: {error}"
                ) from None
            self._programs[name] = Program(compiled, spec, settings["layers"][name])
        programs = self._programs.values()
        self.block_size = max(program.block_size or 0 for program in programs) or _PLAIN_BLOCK_SIZE
        self.block_bytes = sum(total_bytes(p.cache_shapes(1, self.block_size)) for p in programs)
        self.state_bytes = sum(total_bytes(program.state_shapes(1)) for program in programs)

    @staticmethod
    def find_device() -> str | None:
        return next(iter(_gpus(ov.Core())), None)

    def allocate_cache(self, blocks: int) -> None:
        with allocating_cache(blocks * self.block_bytes, self.device, RuntimeError, MemoryError):
            for program in self._programs.values():
                shapes = program.cache_shapes(blocks, self.block_size)
                program.keep({name: self._allocate(*form) for name, form in shapes.items()})

    def allocate_state(self, slots: int) -> None:
        with allocating_cache(slots * self.state_bytes, self.device, RuntimeError, MemoryError):
            for program in self._programs.values():
                shapes = program.state_shapes(slots + EXTRA_STATE_ROWS)
                program.keep({name: self._zeros(*form) for name, form in shapes.items()})

    def copy_state(self, source: int, target: int) -> None:
        for program in self._programs.values():
            program.copy_state_row(source + EXTRA_STATE_ROWS, target + EXTRA_STATE_ROWS)

    def bandwidth(self) -> float | None:
        dtype = getattr(ov.Type, self._properties["INFERENCE_PRECISION_HINT"])
        try:
            return measure_bandwidth(self._compile, self._zeros, dtype)
        except (RuntimeError, MemoryError):  # the cache has taken the device's memory
            return None

    def run(self, program: str, inputs: Mapping[str, Array]) -> list[Array]:
        return self.launch(program, inputs, draws=()).outputs()

    def launch(self, program: str, inputs: Mapping[str, Array], draws: Sequence[Draw]) -> Call:
        return self.begin(program, inputs, draws).start()

    def begin(self, program: str, inputs: Mapping[str, Array], draws: Sequence[Draw] = ()) -> Call:
        """Each program has a request of its own, so it runs beside the others, with no pause."""
        failure = f"the {program} program failed on {self.device}"
        return Call(failure, self._programs[program], inputs, self.block_size, draws)

    def close(self) -> None:
        for program in self._programs.values():
            program.drain()  # it reads weights from the package's mapping
        self._programs = {}

    def _compile(self, model: Any) -> Any:
        return self._core.compile_model(model, self.device.upper(), self._properties)

    def _allocate(self, dtype: Any, shape: list[int]) -> Any:
        if self.device == "cpu":
            return ov.Tensor(dtype, shape)
        context = self._core.get_default_context(self.device.upper())
        return context.create_tensor(dtype, ov.Shape(shape), {})

    def _zeros(self, dtype: Any, shape: list[int]) -> Any:
        tensor, zeros = self._allocate(dtype, shape), ov.Tensor(dtype, shape)
        zeros.data[:] = 0
        tensor.copy_from(zeros)
        return tensor


def _gpus(core: Any) -> list[str]:
    return [name.lower() for name in core.available_devices if name.startswith("GPU")]


def _choose_device(core: Any, wanted: str | None) -> str:
    if wanted == "cpu":
        logger.warning("Running the xpu package by its check route, on OpenVINO's CPU device.")
        return wanted
    gpus = _gpus(core)
    if wanted in gpus:
        return str(wanted)
    if wanted not in (None, "gpu"):
        raise OptionError(
            f"--device {wanted} is not among this host's: {', '.join([*gpus, 'cpu'])}"
        )
    if not gpus:
        raise PackageError(
            "OpenVINO finds no Intel GPU. Install Intel's compute runtime (intel-opencl-icd), or "
            "pass --device cpu to run the package by its check route."
        )
    return gpus[0]


def gpu_refusal(core: Any, device: str, package: Package) -> str | None:
    """Why this GPU cannot run the package. Its one kernel of GroupedMatMul is oneDNN's."""
    if not has_experts(package):
        return None
    if package.manifest["target_settings"]["precision"] == "f32":
        return f"{NO_F32_EXPERTS}. Build it with other --weights"
    if "GPU_HW_MATMUL" not in core.get_property(device.upper(), "OPTIMIZATION_CAPABILITIES"):
        return "OpenVINO runs experts only on a GPU with XMX engines. Build it with --target cpu"
    return None


def _properties(device: str, precision: str, threads: int) -> dict[str, Any]:
    # By default OpenVINO rounds activations and the cache to 8 bits, which no build has verified.
    exact = {"KV_CACHE_PRECISION": precision, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    if device != "cpu":
        return exact | {"INFERENCE_PRECISION_HINT": precision}
    return exact | {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
    }
