"""Runs a package's programs, each in one native call."""

import ctypes
import json
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from aotpack.runtime.errors import EngineError, OptionError, PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.sizes import format_size
from aotpack.runtime.targets import Array, Draw, ExecutorOptions
from aotpack.targets.cpu.run import native
from aotpack.targets.cpu.run.ceilings import measure_ceilings
from aotpack.targets.cpu.run.libraries import choose_library
from aotpack.targets.cpu.run.memory import address, allocate
from aotpack.targets.cpu.run.paused_call import PausedCall
from aotpack.targets.executor_errors import allocating_cache
from aotpack.targets.program_inputs import rows_of, sizes_of

WEIGHTS = "cpu/weights.bin"
OP_LABELS = "cpu/ops.json"
MAX_THREADS = 1024
_LARGEST_KEPT_WORKSPACE = 256 << 20  # one huge image must not hold memory for good
_NOTHING = np.empty((0, 0), np.uint8)


class CpuExecutor:
    max_blocks: int | None = None
    max_slots: int | None = None
    can_copy_state = can_page_state = True

    def __init__(self, package: Package, options: ExecutorOptions) -> None:
        if options.threads > MAX_THREADS:
            raise OptionError(f"--threads must be at most {MAX_THREADS}")
        settings = package.manifest["target_settings"]
        chosen = choose_library(package, options.device)
        self.device: str = chosen["variant"]
        self.block_size: int = settings["block_size"]
        self.block_bytes: int = settings["block_bytes"]
        self.state_bytes: int = settings["state_bytes"]
        self._package = package
        self._programs = package.manifest["programs"]
        self._program_numbers = {name: n for n, name in enumerate(settings["programs"])}
        self._library = native.load(bytes(package.view(chosen["member"])))
        capabilities = self._library.aot_describe().contents.capabilities
        self.can_sample = bool(capabilities & native.CAN_SAMPLE)
        self.can_pause = bool(capabilities & native.CAN_PAUSE)
        self._weights = np.frombuffer(package.view(WEIGHTS), np.uint8)
        self._cache = self._state = _NOTHING
        self._op_nanoseconds: dict[str, Array] = {}
        self._workspaces: dict[str, Array] = {}  # by program, since a paused one keeps its values
        self._session = ctypes.c_void_p()
        opening = native.Options(
            ctypes.sizeof(native.Options),
            options.threads,
            self._weights.ctypes.data,
            self._weights.size,
        )
        if fault := self._library.aot_open(opening, self._session):
            raise PackageError(f"cannot open {package.name}: {fault.decode()}")

    @staticmethod
    def find_device() -> str | None:
        return "cpu"

    def allocate_cache(self, blocks: int) -> None:
        self._cache = _allocate_rows(blocks, self.block_bytes)

    def allocate_state(self, slots: int) -> None:
        self._state = _allocate_rows(slots, self.state_bytes)

    def copy_state(self, source: int, target: int) -> None:
        self._state[target] = self._state[source]

    def save_state(self, slot: int, blocks: Sequence[int]) -> None:
        for part, page in self._paired(slot, blocks):
            page[:] = part

    def load_state(self, slot: int, blocks: Sequence[int]) -> None:
        for part, page in self._paired(slot, blocks):
            part[:] = page

    def begin(self, program: str, inputs: Mapping[str, Array]) -> PausedCall:
        return PausedCall(partial(self.run, program, inputs))

    def run(self, program: str, inputs: Mapping[str, Array], pause: object = None) -> list[Array]:
        specs, number = self._programs[program], self._program_numbers[program]
        kept, sizes = {"cache": self._cache, "state": self._state}, sizes_of(specs, inputs)
        arrays = [
            kept[s["dtype"]]
            if s["dtype"] in kept
            else np.ascontiguousarray(inputs[s["name"]], s["dtype"])
            for s in specs["inputs"]
        ]
        outputs = [
            np.empty((rows_of(s, sizes), s["width"] or 0), s["dtype"]) for s in specs["outputs"]
        ]
        needed = self._library.aot_workspace_bytes(number, max(sizes.values()))
        workspace = self._workspace_of(program, needed)

        described = array("Q")
        for matrix in arrays + outputs:
            described.extend((address(matrix), *matrix.shape))
        call = native.CALL.pack(
            native.CALL.size,
            number,
            described.buffer_info()[0],
            len(arrays) + len(outputs),
            address(workspace),
            workspace.size,
            address(self._op_nanoseconds[program]) if self._op_nanoseconds else 0,
        )
        if pause:
            fault = self._library.aot_run_with_pauses(self._session, call, pause)
        else:
            fault = self._library.aot_run(self._session, call)
        if fault:
            raise EngineError(f"the {program} program refused its inputs: {fault.decode()}")
        return outputs

    def sample(self, logits: Array, draws: Sequence[Draw]) -> list[int]:
        logits = np.ascontiguousarray(logits, np.float32)
        described = native.TENSOR.pack(address(logits), *logits.shape)
        packed = b"".join([native.DRAW.pack(*draw) for draw in draws])
        tokens = array("i", [0]) * len(draws)
        fault = self._library.aot_sample(
            self._session, described, packed, len(draws), tokens.buffer_info()[0]
        )
        if fault:
            raise EngineError(f"sampling refused its inputs: {fault.decode()}")
        return tokens.tolist()

    @contextmanager
    def profiling(self) -> Iterator[Counter[str]]:
        """What it yields gets the nanoseconds spent in each kind of op, when the block ends."""
        labels = json.loads(bytes(self._package.view(OP_LABELS)))
        times = {name: np.zeros(len(ops), np.uint64) for name, ops in labels.items()}
        self._op_nanoseconds, totals = times, Counter[str]()
        try:
            yield totals
        finally:
            self._op_nanoseconds = {}
        for name, ops in labels.items():
            for label, nanoseconds in zip(ops, times[name].tolist(), strict=True):
                totals[label] += nanoseconds

    def ceilings(self) -> tuple[float, float]:
        return measure_ceilings(self._library, self._session)

    def _paired(self, slot: int, blocks: Sequence[int]) -> Iterator[tuple[Array, Array]]:
        """Each part of a slot, and its place in the cache."""
        for index, block in enumerate(blocks):
            part = self._state[slot, index * self.block_bytes :][: self.block_bytes]
            yield part, self._cache[block, : len(part)]

    def _workspace_of(self, program: str, size: int) -> Array:
        size = size or 1  # aligned, even for a program that needs none
        if size <= (workspace := self._workspaces.get(program, _NOTHING)).size:
            return workspace
        try:
            workspace = allocate(size)
        except OSError:
            raise EngineError(f"no memory for a workspace of {format_size(size)}") from None
        if size <= _LARGEST_KEPT_WORKSPACE:
            self._workspaces[program] = workspace
        return workspace

    def close(self) -> None:
        self._library.aot_close(self._session)
        self._session = ctypes.c_void_p()
        self._weights = self._cache = self._state = _NOTHING
        self._workspaces = {}


def _allocate_rows(rows: int, width: int) -> Array:
    with allocating_cache(rows * width, "cpu", OSError, OverflowError):
        return allocate(rows * width or 1)[: rows * width].reshape(rows, width)
