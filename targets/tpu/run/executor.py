"""Runs libtpu's executables on a TPU, or the check route on the CPU."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import jax

from aotpack.runtime.errors import OptionError, PackageError, PluginError
from aotpack.runtime.package import Package
from aotpack.runtime.sizes import format_size
from aotpack.runtime.targets import ExecutorOptions, how_to_install
from aotpack.targets.tpu.run import chips, modules
from aotpack.targets.tpu.run.index import Bucket, CacheLayer
from aotpack.targets.tpu.run.pjrt import PjrtExecutor, cpu_devices

_CHECK_ROUTE = "pass --device cpu to run the package's check route"

logger = logging.getLogger("aotpack")


class TpuExecutor(PjrtExecutor):
    def __init__(self, package: Package, options: ExecutorOptions) -> None:
        self._settings = package.manifest["target_settings"]
        self._recompiling = False
        super().__init__(package, options)
        # The executables' cache has a fixed size. The check route's has any.
        self.max_blocks = (self._settings["blocks"] or None) if self.device == "tpu" else None
        if "encoder" in self.index["programs"]:  # which gets no cache
            self._load_all()

    @staticmethod
    def find_device() -> str | None:
        return "tpu" if chips.attached_chips() and find_spec("libtpu") else None

    def open_devices(self, device: str | None, count: int) -> tuple[str, Sequence[Any]]:
        if device == "cpu":
            logger.warning(
                "Running a tpu package on the CPU by its check route: the plain-attention "
                "StableHLO, not the TPU executables."
            )
            return "cpu", cpu_devices(count)
        if device not in (None, "tpu"):
            raise OptionError(f"--device {device} is not among a tpu package's: tpu, cpu")
        devices = tpu_devices()
        if len(devices) < count:
            raise PackageError(
                f"{self.package.name} is sharded over {count} chips, and this host has "
                f"{len(devices)}. Build it with a smaller --tensor-parallel-size, or "
                f"{_CHECK_ROUTE}."
            )
        if difference := self._difference(devices):
            self._recompile_because(difference)
        return "tpu", devices[:count]

    def cache_dtype(self, layer: CacheLayer) -> str:
        return layer["dtype"] if self.device == "tpu" else super().cache_dtype(layer)

    def allocate_cache(self, blocks: int) -> None:
        if self.max_blocks and blocks > self.max_blocks:
            built = self.max_blocks * self.block_bytes
            raise OptionError(
                f"{self.package.name} was compiled for a cache of {format_size(built)}, not "
                f"{format_size(blocks * self.block_bytes)}. Pass --kv-cache-memory {built}, or "
                "build it with a larger --kv-cache-memory."
            )
        super().allocate_cache(self.max_blocks or blocks)
        self._load_all()

    def load(self, program: str, bucket: Bucket) -> Any:
        if self.device == "cpu":
            return super().load(program, bucket)
        client, placement = self.devices[0].client, modules.placement(self.devices)
        if not self._recompiling:
            try:
                serialized = bytes(self.package.view(bucket["executable"]))
                return client.deserialize_executable(serialized, placement[0])
            except jax.errors.JaxRuntimeError as error:
                self._recompile_because(f"{bucket['executable']} does not load ({error})")
        # In older packages, a program with no cache has one module for both routes.
        member = bucket.get("pallas", bucket["plain"])
        try:
            return client.compile_and_load(bytes(self.package.view(member)), *placement)
        except jax.errors.JaxRuntimeError as error:
            if member != bucket["plain"] and not self.index["programs"][program]["cache"]:
                # Only a cache makes the plain module take other arguments.
                logger.warning("Using plain ops, since %s does not compile: %s", member, error)
                return super().load(program, bucket)
            raise PackageError(
                f"this host cannot compile {member} of {self.package.name}: {error}. Build the "
                "package again with this host's libtpu and --topology."
            ) from None

    def _load_all(self) -> None:
        """At the start, so that no request waits for it."""
        for name, program in self.index["programs"].items() if self.device == "tpu" else ():
            for number in range(len(program["buckets"])):
                self.executable(name, number)

    def _difference(self, devices: Sequence[Any]) -> str | None:
        here = {
            "libtpu": devices[0].client.platform_version,
            "device_kind": devices[0].device_kind,
            "chips": len(devices),
        }
        for key, value in here.items():
            if value != self._settings[key]:
                return f"the executables are for {key} {self._settings[key]!r}, not {value!r}"
        return None

    def _recompile_because(self, reason: str) -> None:
        self._recompiling = True
        logger.warning("Recompiling from the package's StableHLO, which takes a while: %s.", reason)


def tpu_devices() -> list[Any]:
    if not chips.attached_chips():
        raise PackageError(
            f"this host has no TPU. Run the package on a TPU host with the tpu extra, or "
            f"{_CHECK_ROUTE}."
        )
    if not find_spec("libtpu"):
        cure = how_to_install("aotpack[tpu]")
        raise PluginError(f"the tpu target needs libtpu: {cure}, or {_CHECK_ROUTE}")
    try:
        return sorted(jax.local_devices(backend="tpu"), key=lambda device: device.id)
    except RuntimeError as error:
        raise PackageError(f"cannot open the TPU: {error}. Free it, or {_CHECK_ROUTE}.") from None
