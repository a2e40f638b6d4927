"""Adds the C library to a package, so that unpacking it needs no compiler."""

import functools
import tempfile
from collections.abc import Iterable
from pathlib import Path

from aotpack.builder.package_writer import PackageWriter
from aotpack.targets.cpu.build.toolchain import NATIVE, PLATFORMS, run_zig
from aotpack.targets.cpu.run.unpack import HEADER, c_library_members

SOURCES = NATIVE.parent / "library"
LANGUAGE_FLAGS = ("-std=gnu2x", "-D_GNU_SOURCE", "-ffp-contract=off", f"-I{SOURCES}", f"-I{NATIVE}")
# These are the same on every system, and in a static library.
COMMON_FOLDERS = (".", "base", "generation", "pooling", "prompt", "tokenizer", "vision")
_LINKING = {
    "linux": ("-Wl,-soname,libaotpack.so", "-lm"),
    "macos": ("-Wl,-install_name,@rpath/libaotpack.dylib",),
    "windows": ("-Wl,--out-implib,aotpack.lib", "-DAOTPACK_EXPORTS"),
}


def shared_sources(system: str) -> list[Path]:
    return _common_and("dynamic/*.c", "windows/*.c" if system == "windows" else "posix/*.c")


def static_sources() -> list[Path]:
    return _common_and("posix/cores.c", "posix/mapping.c", "static/data_file.c", "static/loader.c")


def _common_and(*others: str) -> list[Path]:
    patterns = [*(f"{folder}/*.c" for folder in COMMON_FOLDERS), *others]
    return sorted(path for pattern in patterns for path in SOURCES.glob(pattern))


def add_c_library(package: PackageWriter, platforms: Iterable[str]) -> None:
    package.add(HEADER, (SOURCES / "aotpack.h").read_bytes())
    for platform in platforms:
        for member, content in _compiled(platform).items():
            package.add(member, content)


@functools.cache  # it is the same for every model
def _compiled(platform: str) -> dict[str, bytes]:
    system, members = platform.partition("-")[0], c_library_members(platform)
    arguments = [
        *("cc", "-target", PLATFORMS[platform].triple, "-mcpu=baseline", *LANGUAGE_FLAGS),
        *("-O2", "-fvisibility=hidden", "-fPIC", "-s", "-shared", "-o", next(iter(members))),
        *map(str, shared_sources(system)),
        *_LINKING[system],
    ]
    with tempfile.TemporaryDirectory(prefix="aotpack-") as folder:
        run_zig(arguments, Path(folder))
        return {member: Path(folder, name).read_bytes() for name, member in members.items()}
