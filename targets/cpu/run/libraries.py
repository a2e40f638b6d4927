"""Chooses among a package's native libraries."""

import logging
import platform
from collections.abc import Sequence
from typing import TypedDict

from aotpack.runtime.errors import OptionError, PackageError
from aotpack.runtime.package import Package
from aotpack.targets.cpu.run import native

# The device of a cross-build's check route: the same programs, compiled for the build's host.
TWIN = "twin"
PLATFORM_NAMES = ("linux-x86_64", "linux-aarch64", "macos-arm64", "windows-x86_64")

logger = logging.getLogger("aotpack")


class Library(TypedDict):
    """An entry of the manifest. Each platform's are listed fastest first, and end with
    one that any of its CPUs can run."""

    platform: str
    variant: str
    member: str
    features: list[str]


def host_platform() -> str:
    system = {"Darwin": "macos"}.get(platform.system(), platform.system().lower())
    machine = {"AMD64": "x86_64"}.get(platform.machine(), platform.machine().lower())
    return f"{system}-{machine}"


def platforms_of(package: Package) -> list[str]:
    libraries: list[Library] = package.manifest["target_settings"]["libraries"]
    return list(dict.fromkeys(library["platform"] for library in libraries))


def missing_features(package: Package) -> dict[str, list[str]]:
    """For each variant of this platform, what it needs and this CPU lacks."""
    libraries = _for_this_platform(package)
    if not libraries:
        return {}
    baseline = native.load(bytes(package.view(libraries[-1]["member"])))
    return {
        library["variant"]: [
            f for f in library["features"] if not baseline.aot_host_has(f.encode())
        ]
        for library in libraries
    }


def choose_library(package: Package, device: str | None) -> Library:
    """The fastest that this CPU runs correctly, unless `device` names a variant."""
    twin: Library | None = package.manifest["target_settings"].get("twin")
    if device == TWIN and twin and twin["platform"] == host_platform():
        return twin
    missing = missing_features(package)
    if not missing:
        built = platforms_of(package)
        raise PackageError(
            f"{package.name} was built for {', '.join(sorted(built))}, and this host is "
            f"{host_platform()}. {_advice()}"
        )
    runnable = [each for each in _for_this_platform(package) if not missing[each["variant"]]]
    if device in (None, "cpu"):
        while fault := _disagreement(package, runnable):
            logger.warning("%s, so it is not used", fault)
            del runnable[0]
        if runnable:
            return runnable[0]
        device = list(missing)[-1]
    if device not in missing:
        raise OptionError(
            f"--device {device} is not among this package's: cpu, {', '.join(missing)}"
        )
    if missing[device]:
        raise PackageError(
            f"the {device} variant needs {', '.join(missing[device])}, which this CPU lacks"
        )
    runnable = runnable[[each["variant"] for each in runnable].index(device) :]
    if fault := _disagreement(package, runnable):
        raise PackageError(fault)
    return runnable[0]


def _disagreement(package: Package, runnable: Sequence[Library]) -> str | None:
    """Checks the first against the next, since its build may have had no CPU that could run it."""
    if len(runnable) < 2:
        return None
    first, second = (native.load(bytes(package.view(each["member"]))) for each in runnable[:2])
    can_probe = first.aot_describe().contents.capabilities & native.CAN_PROBE
    if not can_probe or first.aot_agrees_with(second.aot_probe):
        return None
    names = [each["variant"] for each in runnable]
    return f"on this CPU the {names[0]} variant does not give the results of {names[1]}"


def _advice() -> str:
    if host_platform() in PLATFORM_NAMES:
        return f"Build it with --platform {host_platform()}."
    return f"The cpu target runs only on {', '.join(PLATFORM_NAMES)}."


def _for_this_platform(package: Package) -> list[Library]:
    settings = package.manifest["target_settings"]
    native.check_abi(settings["abi_version"])
    return [library for library in settings["libraries"] if library["platform"] == host_platform()]
