"""Finds TPUs, and keeps JAX from loading libtpu where there is none.

Once loaded, libtpu asks a cloud metadata server what it is running on. So only the PCI bus may
say that there is a TPU.
"""

import os
from contextlib import suppress
from pathlib import Path

from jax.extend.backend import register_backend_factory

PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
_GENERATIONS = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
}


def attached_chips() -> list[str]:
    """The generation of each TPU on the PCI bus."""
    chips = []
    for folder in sorted(PCI_DEVICES.glob("*")):
        with suppress(OSError, KeyError):
            if (folder / "vendor").read_text().strip() == _GOOGLE:
                chips.append(_GENERATIONS[(folder / "device").read_text().strip()])
    return chips


def restrain_libtpu() -> None:
    """Call it before JAX first needs a backend, which is when it tries them all."""
    os.environ["ENABLE_RUNTIME_UPTIME_TELEMETRY"] = "0"  # importing JAX on a TPU host sets it to 1
    if not attached_chips():
        with suppress(RuntimeError):  # the program that embeds us has opened a TPU of its own
            register_backend_factory("tpu", _no_tpu)


def _no_tpu() -> None:
    raise RuntimeError("there is no TPU on the PCI bus")
