"""Adds the sources of a static library to a package, for an app's own toolchain to compile."""

import functools
import io
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from aotpack.builder.package_writer import PackageWriter
from aotpack.targets.cpu.build.c_names import external_names
from aotpack.targets.cpu.build.library import COMMON_FOLDERS, SOURCES, static_sources
from aotpack.targets.cpu.build.toolchain import (
    NATIVE,
    PLATFORMS,
    InstructionSet,
    variant_macros,
)
from aotpack.targets.cpu.run.sources import SOURCE_ARCHIVE

_PROGRAM, _EXPORTS = "generated/program.c", "library/static/exports.c"


def add_sources(package: PackageWriter, program: str, cache_bits: int) -> None:
    files = _own_files() | {_PROGRAM: program}
    kernels = [name for name in files if name.startswith("native/") and name.endswith(".c")]
    of_variant, of_library = [_PROGRAM, _EXPORTS, *kernels], list(map(_name, static_sources()))
    variants = {
        machine: PLATFORMS[f"linux-{machine}"].instruction_sets for machine in ("x86_64", "aarch64")
    }
    names, private = _symbols(files, of_variant), _symbols(files, of_library)
    files |= {
        "generated/library_names.h": _defines(_prefixed(private, "aotpack_private_")),
        "generated/variants.h": _variant_list(variants),
        "generated/targets.cmake": _targets(of_library, of_variant, variants),
    }
    for isa in (isa for each in variants.values() for isa in each):
        macros = variant_macros(isa, cache_bits) | _prefixed(names, f"aotpack_{isa.name}_")
        files[f"generated/variant_{isa.name}.h"] = _defines(macros)
    package.add(SOURCE_ARCHIVE, _archive(files))


@functools.cache
def _own_files() -> dict[str, str]:
    headers = [path for name in (*COMMON_FOLDERS, "static") for path in SOURCES.glob(f"{name}/*.h")]
    paths = [*NATIVE.rglob("*.[ch]"), *headers, *static_sources(), NATIVE.parent / _EXPORTS]
    files = {_name(path): path.read_text(encoding="utf-8") for path in sorted(paths)}
    files["aotpack.h"] = files.pop("library/aotpack.h")
    files["CMakeLists.txt"] = (SOURCES / "static/CMakeLists.txt").read_text(encoding="utf-8")
    return files


def _name(path: Path) -> str:
    return path.relative_to(NATIVE.parent).as_posix()


def _symbols(files: Mapping[str, str], sources: Iterable[str]) -> list[str]:
    names = {name for source in sources for name in external_names(files[source])}
    return sorted(name for name in names if not name.startswith("aotpack_"))


def _prefixed(names: Iterable[str], prefix: str) -> dict[str, str]:
    """No symbol may clash with one of the app's, or of another variant."""
    return {name: prefix + name for name in names}


def _defines(macros: Mapping[str, str]) -> str:
    return _lines(*(f"#define {name} {value}" for name, value in macros.items()))


def _variant_list(variants: Mapping[str, Iterable[InstructionSet]]) -> str:
    lines = ["// Each variant and the features that it needs, fastest first."]
    for machine, sets in variants.items():
        entries = " ".join(f'X({isa.name}, "{" ".join(isa.features)}")' for isa in sets)
        lines += [f"#ifdef __{machine}__", f"#define FOR_EACH_VARIANT(X) {entries}", "#endif"]
    return _lines(*lines)


def _targets(
    library: list[str], variant: list[str], variants: Mapping[str, Iterable[InstructionSet]]
) -> str:
    lines = [
        f"target_sources(aotpack PRIVATE {' '.join(library)})",
        f"set(AOTPACK_VARIANT_SOURCES {' '.join(variant)})",
    ]
    for machine, sets in variants.items():
        lines.append(f"if(AOTPACK_IS_{machine.upper()})")
        lines += (f"  aotpack_add_variant({x.name} {_flags(machine, x)})" for x in sets)
        lines.append("endif()")
    return _lines(*lines)


def _flags(machine: str, isa: InstructionSet) -> str:
    if machine == "aarch64":  # no older core has any of these features
        return "-march=" + "+".join(["armv8.2-a", *isa.features]) if isa.features else ""
    return " ".join(f"-m{feature.replace('_', '-')}" for feature in isa.features)


def _lines(*lines: str) -> str:
    return "\n".join(lines) + "\n"


def _archive(files: Mapping[str, str]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in sorted(files.items()):
            entry = zipfile.ZipInfo(name)  # dated 1980, so that builds repeat
            entry.create_system = 3
            archive.writestr(entry, text, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
