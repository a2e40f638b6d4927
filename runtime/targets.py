"""The registry of targets, and what the engine needs from a target's run half."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, Protocol

from numpy.typing import NDArray

from aotpack.runtime.errors import OptionError
from aotpack.runtime.package import Package

PROTOCOL_VERSION = 1
ENTRY_POINT_GROUP = "aotpack.targets"

Array = NDArray[Any]


@dataclass(frozen=True, kw_only=True)
class Target:
    """What an `aotpack.targets` entry point names. Importing it must import neither half."""

    name: str
    summary: str
    weight_formats: tuple[str, ...]
    compiler: str  # "module:name" of a `builder.compiler.Compiler` class
    executor: str  # "module:name" of an `Executor` class
    build_needs: tuple[str, ...] = ()  # modules, beyond the builder's own
    run_needs: tuple[str, ...] = ()
    extra: str = "build"  # the extra of aotpack that installs them
    protocol: int


@dataclass(frozen=True, kw_only=True)
class ExecutorOptions:
    device: str | None
    threads: int


class Executor(Protocol):
    """Runs a package's programs, and owns their cache. It is called by one thread at a time."""

    device: str
    block_size: int  # tokens
    block_bytes: int

    def __init__(self, package: Package, options: ExecutorOptions) -> None: ...

    def allocate_cache(self, blocks: int) -> None: ...

    def run(self, program: str, inputs: Mapping[str, Array]) -> list[Array]:
        """Takes every input of the program but the cache. The caller owns the results."""

    def close(self) -> None: ...


def target_names() -> list[str]:
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names)


def find_target(name: str) -> Target:
    found = entry_points(group=ENTRY_POINT_GROUP, name=name)
    if not found:
        raise OptionError(f"unknown target {name!r}; installed: {', '.join(target_names())}")
    target: Target = found[name].load()
    if target.protocol != PROTOCOL_VERSION:
        raise OptionError(
            f"target {name!r} speaks protocol {target.protocol}, and this aotpack speaks "
            f"{PROTOCOL_VERSION}. Upgrade the older of the two."
        )
    return target


def open_executor(package: Package, options: ExecutorOptions) -> Executor:
    executor: type[Executor] = pkgutil.resolve_name(
        find_target(package.manifest["target"]).executor
    )
    return executor(package, options)
