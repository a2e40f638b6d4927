"""Runs a package's plain-attention StableHLO on the devices of any PJRT client."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxlib import xla_client

from aotpack.runtime.errors import EngineError, OptionError, PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.package.manifest import TensorSpec
from aotpack.runtime.sizes import format_size
from aotpack.runtime.targets import Array, ExecutorOptions
from aotpack.targets.executor_errors import allocating_cache, require_layout
from aotpack.targets.program_inputs import given_inputs, rows_of, sizes_of
from aotpack.targets.tpu.run import arrays, index, modules, padding
from aotpack.targets.tpu.run.bandwidth import measure_bandwidth
from aotpack.targets.tpu.run.chips import restrain_libtpu
from aotpack.targets.tpu.run.index import AXIS, WEIGHTS, Bucket, CacheLayer, StoredArray, is_stepped
from aotpack.targets.tpu.run.slots import copy_slot

restrain_libtpu()
_NO_MEMORY = (MemoryError, jax.errors.JaxRuntimeError)


def cpu_devices(count: int) -> list[Any]:
    """Virtual devices on a client of their own, which leaves JAX's settings as they are."""
    client: Any = xla_client.make_cpu_client(num_devices=count)
    return list(client.local_devices())


def plain_cache_dtype(layer: CacheLayer) -> str:
    """To update a bfloat16 array, XLA's CPU compiler widens all of it. So it sees only the bits."""
    return "uint16" if layer["dtype"] == "bfloat16" else layer["dtype"]


class PjrtExecutor:
    """An `Executor`, but for `find_device` and `open_devices`, which a target adds."""

    max_blocks: int | None = None
    can_copy_state = True

    device: str

    def __init__(self, package: Package, options: ExecutorOptions) -> None:
        self.package = package
        self.index: index.Index = package.json(index.INDEX)
        require_layout(package, self.index["version"], index.INDEX_VERSION)
        self.block_size = self.index["block_size"]
        self.block_bytes = self.index["block_bytes"]
        self.state_bytes = self.index["state_bytes"]
        self.max_slots: int | None = self.index["slots"]
        self._check_limits(options)
        self.device, self.devices = self.open_devices(options.device, self.index["shards"])
        self._mesh = Mesh(np.array(self.devices), (AXIS,))
        self._whole = NamedSharding(self._mesh, arrays.WHOLE)
        self._weights = [self._upload(stored) for stored in self.index["weights"]]
        self._blocks = 0
        self._caches: dict[str, list[jax.Array]] = {}
        self._states: dict[str, list[jax.Array]] = {}
        self._executables: dict[tuple[str, int], Any] = {}
        self._last_inputs: dict[tuple[str, int, str], tuple[Array, jax.Array]] = {}

    def open_devices(self, device: str | None, count: int) -> tuple[str, Sequence[Any]]:
        """What to call the device that `--device` asks for, and `count` PJRT devices of it."""
        raise NotImplementedError

    def load(self, program: str, bucket: Bucket) -> Any:
        """The bucket's PJRT executable, loaded on the devices."""
        bytecode = bytes(self.package.view(bucket["plain"]))
        text = modules.with_cache_blocks(bytecode, self.block_size, self._blocks)
        return self.devices[0].client.compile_and_load(text, *modules.placement(self.devices))

    def cache_dtype(self, layer: CacheLayer) -> str:
        return plain_cache_dtype(layer)

    def allocate_cache(self, blocks: int) -> None:
        def zeros(layer: CacheLayer) -> jax.Array:
            dtype = self.cache_dtype(layer)
            return self._zeros(arrays.cache_spec(layer, blocks, self.block_size, dtype))

        self._blocks, self._caches, self._executables = blocks, {}, {}
        with allocating_cache(blocks * self.block_bytes, self.device, *_NO_MEMORY):
            for name, program in self.index["programs"].items():
                self._caches[name] = [zeros(layer) for layer in program["cache"]]

    def allocate_state(self, slots: int) -> None:
        """The modules take all the slots that they were built for."""
        if slots > self.index["slots"]:
            raise _too_many_requests(slots, self.index["slots"])
        try:
            for name, program in self.index["programs"].items():
                self._states[name] = list(map(self._zeros, arrays.state_specs(program)))
        except _NO_MEMORY:
            size = format_size(self.index["slots"] * self.state_bytes)
            raise PackageError(f"no memory on {self.device} for {size} of state") from None
        self.copy_state(0, 0)  # compiles it, so that no request waits for that

    def copy_state(self, source: int, target: int) -> None:
        for tables in filter(None, self._states.values()):
            tables[:] = copy_slot(tables, source, target)

    def bandwidth(self) -> float | None:
        try:
            return measure_bandwidth(self._mesh)
        except _NO_MEMORY:  # the cache has taken it all
            return None

    def executable(self, program: str, number: int) -> Any:
        """Loads a bucket when it is first asked for."""
        if (program, number) not in self._executables:
            bucket = self.index["programs"][program]["buckets"][number]
            self._executables[program, number] = self.load(program, bucket)
        return self._executables[program, number]

    def run(self, program: str, inputs: Mapping[str, Array]) -> list[Array]:
        signature = self.package.manifest["programs"][program]
        entry = self.index["programs"][program]
        number = padding.choose_bucket(program, entry, sizes_of(signature, inputs))
        try:
            first, *more = [
                self._run_bucket(program, number, part)
                for part in padding.passes(signature, entry["buckets"][number], inputs)
            ]
        except jax.errors.JaxRuntimeError as error:
            raise EngineError(f"the {program} program failed on {self.device}: {error}") from None
        return [
            np.concatenate([first[i], *(part[i] for part in more)])
            if more and spec["rows"] == padding.CHOSEN_ROWS
            else first[i]
            for i, spec in enumerate(signature["outputs"])
        ]

    def close(self) -> None:
        self._weights, self._caches, self._executables, self._last_inputs = [], {}, {}, {}
        self._states = {}

    def _run_bucket(self, program: str, number: int, inputs: Mapping[str, Array]) -> list[Array]:
        signature = self.package.manifest["programs"][program]
        entry = self.index["programs"][program]
        cache, state = self._caches.get(program, []), self._states.get(program, [])
        arguments = [
            *(self._weights[i] for i in entry["weights"]),
            *(
                self._send(program, number, spec, inputs[spec["name"]])
                for spec in given_inputs(signature)
            ),
            *cache,
            *state,
        ]
        outcome = self.executable(program, number).execute_sharded(arguments)
        results = iter(outcome.disassemble_into_single_device_arrays())

        sizes, wanted = sizes_of(signature, inputs), []
        for spec, pieces in zip(
            signature["outputs"], entry["buckets"][number]["pieces"], strict=True
        ):
            rows = rows_of(spec, sizes)
            parts = [next(results)[0] for _ in pieces]
            starts = np.cumsum([0, *pieces[:-1]])
            needed = [array for array, start in zip(parts, starts, strict=True) if start < rows]
            for array in needed:
                array.copy_to_host_async()
            wanted.append((spec, rows, needed))
        for kept in (cache, state):
            kept[:] = [
                jax.make_array_from_single_device_arrays(old.shape, old.sharding, next(results))
                for old in kept
            ]
        return [
            np.concatenate([np.empty((0, spec["width"] or 0), spec["dtype"]), *needed])[:rows]
            for spec, rows, needed in wanted
        ]

    def _send(self, program: str, number: int, spec: TensorSpec, array: Array) -> jax.Array:
        """An input that is as it was in the bucket's last call is on the device already."""
        key = (program, number, spec["name"])
        if key not in self._last_inputs or not np.array_equal(self._last_inputs[key][0], array):
            entry = self.index["programs"][program]
            sizes = entry["buckets"][number]["sizes"]
            shape = padding.padded_shape(spec, sizes, entry["table_width"])
            padded = padding.pad(array, shape, spec["dtype"])
            sent = jax.device_put(padded, self._whole)
            if not is_stepped(entry):  # an encoder's inputs are large, and do not come again
                return sent  # type: ignore[no-any-return]
            self._last_inputs[key] = padded[: len(array), : array.shape[1]], sent
        return self._last_inputs[key][1]

    def _upload(self, stored: StoredArray) -> jax.Array:
        array = arrays.read_weight(self.package.view(WEIGHTS), stored)
        sharding = NamedSharding(self._mesh, arrays.weight_spec(stored).partition)
        try:
            return jax.device_put(array, sharding)  # type: ignore[no-any-return]
        except jax.errors.JaxRuntimeError as error:
            raise PackageError(
                f"cannot load {self.package.name} on {self.device}: {error}"
            ) from None

    def _zeros(self, spec: arrays.ArraySpec) -> jax.Array:
        zeros = np.zeros(spec.shape, spec.dtype)
        sharding = NamedSharding(self._mesh, spec.partition)
        # A copy of its own can be donated, and waiting keeps one layer on the host at a time.
        array: jax.Array = jax.device_put(zeros, sharding, may_alias=False)
        return array.block_until_ready()

    def _check_limits(self, options: ExecutorOptions) -> None:
        for name, program in self.index["programs"].items():
            if name != "encoder" and not is_stepped(program):
                continue
            sizes = program["buckets"][-1]["sizes"]
            tokens = options.max_num_batched_tokens
            if tokens > sizes["tokens"]:
                raise OptionError(
                    f"--max-num-batched-tokens {tokens} is above the package's largest bucket of "
                    f"{sizes['tokens']}. Lower it, or build with larger --token-buckets."
                )
            if min(options.max_num_seqs, tokens) > sizes.get("requests", tokens):
                raise _too_many_requests(options.max_num_seqs, sizes["requests"])


def _too_many_requests(wanted: int, built: int) -> OptionError:
    return OptionError(
        f"--max-num-seqs {wanted} is above the package's {built}. Lower it, or build with a "
        "larger --max-num-seqs."
    )
