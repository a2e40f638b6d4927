"""Adds the C library to a package, so that unpacking it needs no compiler."""

import functools
import tempfile
from collections.abc import Iterable
from pathlib import Path

from aotpack.builder.package_writer import PackageWriter
from aotpack.targets.cpu.build.toolchain import NATIVE, PLATFORMS, run_zig
from aotpack.targets.cpu.run.unpack import (
    HEADER,
    c_library_member,
    c_library_name,
)

SOURCES = NATIVE.parent / "library"
LANGUAGE_FLAGS = ("-std=gnu2x", "-D_GNU_SOURCE", "-ffp-contract=off", f"-I{NATIVE}")


def add_c_library(package: PackageWriter, platforms: Iterable[str]) -> None:
    package.add(HEADER, (SOURCES / "aotpack.h").read_bytes())
    for platform in platforms:
        package.add(c_library_member(platform), _compiled(platform))


@functools.cache  # it is the same for every model
def _compiled(platform: str) -> bytes:
    name = c_library_name(platform)
    naming = f"-install_name,@rpath/{name}" if name.endswith(".dylib") else f"-soname,{name}"
    arguments = [
        *("cc", "-target", PLATFORMS[platform].triple, "-mcpu=baseline", *LANGUAGE_FLAGS),
        *("-O2", "-fvisibility=hidden", "-fPIC", "-s", "-shared", f"-Wl,{naming}", "-o", name),
        *map(str, sorted(SOURCES.glob("*.c"))),
    ]
    with tempfile.TemporaryDirectory(prefix="aotpack-") as folder:
        run_zig(arguments, Path(folder))
        return Path(folder, name).read_bytes()
