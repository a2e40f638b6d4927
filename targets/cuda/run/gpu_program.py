"""One program on the GPU. Its weights, its cache and its states never leave it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from aotpack.runtime.package import Package
from aotpack.runtime.targets import Array
from aotpack.targets.cuda.run.decode.plan import is_planned, read_plan
from aotpack.targets.cuda.run.decode.policy import may_use_kernels
from aotpack.targets.cuda.run.decode.runner import DecodeRunner
from aotpack.targets.cuda.run.gpu import LOG_ERRORS_ONLY, Gpu
from aotpack.targets.cuda.run.steps import BOUNDS, UPDATED, Step, leaving_states

_NO_GRAPH = -1


class _Replay(NamedTuple):
    """A CUDA graph reads and writes the addresses that it was captured with."""

    binding: Any
    options: Any
    fill_inputs: Callable[[Mapping[str, Array]], None]
    outputs: list[Any]


class Outputs(NamedTuple):
    buffers: list[Any]
    owner: Any = None  # of their memory


class GpuProgram:
    def __init__(self, package: Package, name: str, gpu: Gpu) -> None:
        self._gpu = gpu
        self._widths = [s["width"] or 0 for s in package.manifest["programs"][name]["outputs"]]
        options = ort.SessionOptions()
        options.log_severity_level = LOG_ERRORS_ONLY
        options.intra_op_num_threads = 1
        if weights := package.view(f"cuda/{name}.data"):
            options.add_external_initializers_from_files_in_memory(
                [f"{name}.data"], [np.frombuffer(weights, np.uint8)], [len(weights)]
            )
        settings = package.manifest["target_settings"]
        self._states = [state["name"] for state in settings["states"][name]]
        model = bytes(package.view(f"cuda/{name}.onnx"))
        self._session, self._captures = gpu.open_session(
            model, options, is_decoder=bool(settings["layers"][name] or self._states)
        )
        self.input_names: list[str] = [tensor.name for tensor in self._session.get_inputs()]
        self._output_names = [f"output_{index}" for index in range(len(self._widths))]
        self._eager_options = _run_options(_NO_GRAPH)
        self._replays: dict[tuple[Any, ...], _Replay] = {}
        self._captured = 0
        self._outputs: list[Any] = []  # the largest yet, which smaller batches share
        self._kept: dict[str, Any] = {}
        self._decode: DecodeRunner | None = None
        if (plan := read_plan(package, name)) and may_use_kernels(package, name, gpu.driver):
            self._decode = DecodeRunner(plan, weights, settings["block_size"], gpu)

    def allocate(self, name: str, shape: Sequence[int], dtype: str) -> None:
        self._replays = {}
        self._kept[name] = self._gpu.allocate_pages(self._session, shape, dtype)
        if self._decode:
            self._decode.use_cache(name, self._kept[name].data_ptr())

    def copy_row(self, names: Sequence[str], source: int, target: int) -> None:
        self._gpu.copy_row([self._kept[name] for name in names], source, target)

    def run(self, step: Step) -> list[Array]:
        outputs = self.start(step)
        return list(map(self._gpu.read_rows, outputs.buffers, step.output_rows))

    def start(self, step: Step) -> Outputs:
        """Returns once the step is on the stream."""
        if self._decode and is_planned(step):
            self._decode.start(step)
            return Outputs([self._decode.output])
        if step.batch and self._captures:
            return Outputs(self._replay(step, step.batch))
        binding = self._run_eagerly(step)
        return Outputs(binding.get_outputs()[len(self._states) :], binding)

    def _run_eagerly(self, step: Step) -> Any:
        binding = self._new_binding()
        for name, array in step.arrays.items():
            binding.bind_cpu_input(name, array)
        for name in self._output_names:
            binding.bind_output(name, self._gpu.kind, self._gpu.index)
        self._session.run_with_iobinding(binding, self._eager_options)
        return binding

    def _replay(self, step: Step, batch: int) -> list[Any]:
        """ONNX Runtime captures a graph the first time that it meets its number, and to do so runs
        it several times. Keys may be written again, but a state must advance only once."""
        shapes = tuple(array.shape for array in step.arrays.values())  # which decide the bounds
        if shapes not in self._replays:
            self._replays[shapes] = self._prepare_replay(step, batch)
            if self._states:
                self._launch(self._replays[shapes], leaving_states(step.arrays))
        replay = self._replays[shapes]
        self._launch(replay, step.arrays)
        return replay.outputs

    def _launch(self, replay: _Replay, arrays: Mapping[str, Array]) -> None:
        replay.fill_inputs(arrays)
        self._session.run_with_iobinding(replay.binding, replay.options)

    def _prepare_replay(self, step: Step, batch: int) -> _Replay:
        binding, arrays = self._new_binding(), dict(step.arrays)
        if BOUNDS in arrays:
            binding.bind_cpu_input(BOUNDS, arrays.pop(BOUNDS))
        fill_inputs = self._gpu.bind_inputs(binding, arrays)
        if not self._outputs or self._outputs[0].shape()[0] < batch:
            self._outputs = [self._gpu.allocate((batch, w), "float32") for w in self._widths]
        for name, buffer in zip(self._output_names, self._outputs, strict=True):
            self._gpu.bind_rows(binding, name, buffer, batch)
        self._captured += 1
        return _Replay(binding, _run_options(self._captured), fill_inputs, self._outputs)

    def _new_binding(self) -> Any:
        binding = self._session.io_binding()
        for name, pages in self._kept.items():
            binding.bind_ortvalue_input(name, pages)
        for name in self._states:
            binding.bind_ortvalue_output(name + UPDATED, self._kept[name])
        return binding


def _run_options(graph: int) -> Any:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options
