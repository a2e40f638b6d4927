"""Runs a plan on the GPU, as a CUDA graph for each shape of step."""

from collections.abc import Callable, Mapping
from ctypes import c_int, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aotpack.runtime.targets import Array
from aotpack.targets.cuda.run.decode.launches import ATTENTION_BLOCKS, launch_of, partials_bytes
from aotpack.targets.cuda.run.decode.plan import MOST_REQUESTS, Kernel, Plan
from aotpack.targets.cuda.run.driver import Call
from aotpack.targets.cuda.run.gpu import Gpu
from aotpack.targets.cuda.run.steps import Step


class _Replay(NamedTuple):
    fill_inputs: Callable[[Mapping[str, Array]], None]
    launch: Callable[[], None]


class DecodeRunner:
    """It holds the weights as the package has them. ONNX Runtime reorders its own copy."""

    def __init__(self, plan: Plan, weights: memoryview, block_size: int, gpu: Gpu) -> None:
        self._gpu, self._kernels, self._block_size = gpu, plan["kernels"], block_size
        self._read = {name for kernel in self._kernels for name in kernel["inputs"]}
        *inner, last = self._kernels
        self.output = gpu.allocate((MOST_REQUESTS, last["width"]), "float32")
        sizes = {kernel["result"]: MOST_REQUESTS * kernel["width"] * 2 for kernel in inner}
        sizes |= {
            "partials": max(partials_bytes(k) for k in inner if k["name"] == "attention"),
            "arrivals": 4 * ATTENTION_BLOCKS,
            "weights": len(weights),
        }
        self._memory, self._addresses = gpu.allocate_parts(sizes)
        start = self._addresses["weights"]
        gpu.driver.write(start, np.frombuffer(weights, np.uint8))
        self._addresses |= {name: start + x["offset"] for name, x in plan["weights"].items()}
        self._addresses[last["result"]] = self.output.data_ptr()
        self._replays: dict[tuple[Any, ...], _Replay] = {}

    def use_cache(self, name: str, address: int) -> None:
        self._replays = {}
        self._addresses[name] = address

    def start(self, step: Step) -> None:
        shapes = tuple(array.shape for array in step.arrays.values())
        if shapes not in self._replays:
            self._replays[shapes] = self._capture(step)
        replay = self._replays[shapes]
        replay.fill_inputs(step.arrays)
        replay.launch()

    def _capture(self, step: Step) -> _Replay:
        arrays = {name: array for name, array in step.arrays.items() if name in self._read}
        addresses, fill_inputs = self._gpu.place_inputs(arrays)
        addresses |= self._addresses
        calls = [self._call(kernel, step, addresses) for kernel in self._kernels]
        return _Replay(fill_inputs, self._gpu.driver.capture(calls))

    def _call(self, kernel: Kernel, step: Step, addresses: Mapping[str, int]) -> Call:
        def pointers(*names: str | None) -> list[Any]:
            return [c_void_p(addresses[name] if name else None) for name in names]

        assert step.batch
        name, table_width = kernel["name"], step.arrays["block_table"].shape[1]
        arguments = pointers(*kernel["inputs"], kernel["result"])
        if name == "linear":
            arguments.append(c_int(step.batch))
        if name == "attention":
            arguments += [c_int(table_width), *pointers("partials", "arrivals")]
        launch = launch_of(kernel, step.batch, table_width * self._block_size)
        constants = kernel["constants"] | launch.constants | {"BLOCK_SIZE": self._block_size}
        function = self._gpu.driver.load_kernel(
            Path(__file__).with_name(f"{name}.cu"), name, constants
        )
        return Call(function, launch.grid, launch.threads, arguments)
