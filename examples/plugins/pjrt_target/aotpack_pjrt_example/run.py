"""The run half. The base class pads each step, owns the cache, and compiles the modules."""

from collections.abc import Sequence
from typing import Any

import jax

from aotpack.runtime.errors import OptionError, PackageError
from aotpack.targets.tpu.run.pjrt import PjrtExecutor, cpu_devices
from aotpack_pjrt_example import PLATFORM


class ExampleExecutor(PjrtExecutor):
    @staticmethod
    def find_device() -> str | None:
        return PLATFORM if _attached() else None

    def open_devices(self, device: str | None, count: int) -> tuple[str, Sequence[Any]]:
        if device == "cpu":  # the check route
            return "cpu", cpu_devices(count)
        if device not in (None, PLATFORM):
            raise OptionError(f"--device must be {PLATFORM} or cpu, not {device}")
        devices = _attached()
        if len(devices) < count:
            raise PackageError(
                f"the package needs {count} {PLATFORM} devices, and this host has "
                f"{len(devices)}. Install the PJRT plugin, or pass --device cpu."
            )
        return PLATFORM, devices[:count]


def _attached() -> list[Any]:
    try:
        return jax.local_devices(backend=PLATFORM)
    except RuntimeError:
        return []
