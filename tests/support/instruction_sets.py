"""Builds cpu packages with other variants than the usual ones."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

from aotpack.targets.cpu.build.toolchain import PLATFORMS, InstructionSet
from aotpack.targets.cpu.run.libraries import host_platform

EMULATED_AVX512 = InstructionSet(
    "emulated-avx512vnni",
    str(Path(__file__).parents[1] / "targets" / "cpu" / "emulated_avx512.h"),
    "x86_64",
    ("avx2", "fma"),
)


def with_emulated_avx512():
    """While it lasts, an x86 build gets that variant as its default, unless the CPU has it."""
    cpu = Path("/proc/cpuinfo")
    if cpu.exists() and "avx512_vnni" in cpu.read_text():
        return nullcontext()
    platform = PLATFORMS["linux-x86_64"]
    changed = replace(platform, instruction_sets=(EMULATED_AVX512, *platform.instruction_sets))
    return mock.patch.dict(PLATFORMS, {"linux-x86_64": changed})


def is_x86():
    return host_platform() == "linux-x86_64"
