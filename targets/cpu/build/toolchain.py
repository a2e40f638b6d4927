"""Compiles generated C and the kernels with the zig wheel, once for each instruction set."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from aotpack.builder.errors import BuildError

NATIVE = Path(__file__).parent.parent / "native"


@dataclass(frozen=True)
class InstructionSet:
    name: str
    header: str  # relative to native/
    cpu: str  # zig's name for the baseline
    features: tuple[str, ...] = ()  # as both zig and native/host.c name them


@dataclass(frozen=True)
class Platform:
    triple: str
    instruction_sets: tuple[InstructionSet, ...]  # fastest first; the last runs on any CPU
    library_suffix: str = ".so"


_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
_AMX = InstructionSet("amx", "isa/amx.h", "x86_64", (*_AVX512, "amx_tile", "amx_int8"))
_X86 = (
    InstructionSet("avx512vnni", "isa/avx512vnni.h", "x86_64", _AVX512),
    InstructionSet("avxvnni", "isa/avxvnni.h", "x86_64", (*_AVX2, "avxvnni")),
    InstructionSet("avx2", "isa/avx2.h", "x86_64", _AVX2),
    InstructionSet("portable", "isa/portable.h", "x86_64"),
)

# A variant's name is unique across the platforms.
PLATFORMS = {
    "linux-x86_64": Platform("x86_64-linux-gnu.2.28", (_AMX, *_X86)),
    "linux-aarch64": Platform(
        "aarch64-linux-gnu.2.28",
        (
            InstructionSet("i8mm", "isa/i8mm.h", "generic", ("i8mm",)),
            InstructionSet("dotprod", "isa/dotprod.h", "generic", ("dotprod",)),
            InstructionSet("neon", "isa/neon.h", "generic"),
        ),
    ),
    "macos-arm64": Platform(
        "aarch64-macos.11.0",  # the first for Arm
        (InstructionSet("apple", "isa/dotprod.h", "apple_m1"),),
    ),
    "windows-x86_64": Platform(
        "x86_64-windows-gnu",
        tuple(replace(isa, name=f"windows-{isa.name}") for isa in _X86),
        library_suffix=".dll",
    ),
}

# With no contraction, the order of arithmetic is the source's, in every tile shape alike.
_FLAGS = ("-O3", "-std=gnu2x", "-ffp-contract=off", "-fvisibility=hidden", "-fPIC", "-Wno-psabi")


def kernel_sources() -> list[Path]:
    return sorted([*NATIVE.glob("*.c"), *NATIVE.glob("formats/*.c")])


def compiler_flags(platform: Platform, isa: InstructionSet, cache_bits: int) -> list[str]:
    return [
        *("-target", platform.triple, "-mcpu=" + "+".join([isa.cpu, *isa.features])),
        *_FLAGS,
        f"-I{NATIVE}",
        *(f"-D{name}={value}" for name, value in variant_macros(isa, cache_bits).items()),
    ]


def variant_macros(isa: InstructionSet, cache_bits: int) -> dict[str, str]:
    return {
        "AOT_ISA": f'"{isa.header}"',
        "AOT_CACHE_BITS": str(cache_bits),
        "AOT_FEATURES": "".join(f'"{feature}",' for feature in isa.features),
    }


def compile_library(program: str, flags: Sequence[str]) -> bytes:
    """zig caches the kernels' objects, so that only a machine's first build compiles them."""
    with tempfile.TemporaryDirectory(prefix="aotpack-") as folder:
        Path(folder, "program.c").write_text(program, encoding="ascii")
        sources = ["program.c", *map(str, kernel_sources())]
        run_zig(["cc", *flags, "-s", "-shared", *sources, "-o", "library"], Path(folder))
        return Path(folder, "library").read_bytes()


def run_zig(arguments: Sequence[str], folder: Path) -> None:
    command = [sys.executable, "-m", "ziglang", *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode:
        raise BuildError(f"the C compiler failed:\n{result.stderr.strip()[-2000:]}")
