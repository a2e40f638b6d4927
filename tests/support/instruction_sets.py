"""Builds cpu packages with other variants than the usual ones."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

from aotpack.targets.cpu.build.toolchain import PLATFORMS, InstructionSet
from aotpack.targets.cpu.run.libraries import host_platform

HEADERS = Path(__file__).parents[1] / "targets" / "cpu"
X86 = PLATFORMS["linux-x86_64"]


def with_variants(*names):
    """While it lasts, an x86 build has these variants. A name that the target lacks is that of a
    header among the tests, which runs on AVX2."""
    own = {isa.name: isa for isa in X86.instruction_sets}
    chosen = tuple(own.get(name) or _of_the_tests(name) for name in names)
    return mock.patch.dict(PLATFORMS, {"linux-x86_64": replace(X86, instruction_sets=chosen)})


def _of_the_tests(name):
    header = HEADERS / f"{name.replace('-', '_')}.h"
    return InstructionSet(name, str(header), "x86_64", ("avx2", "fma"))


def with_emulated_avx512():
    """While it lasts, an x86 build gets that variant as its default, unless the CPU has it."""
    cpu = Path("/proc/cpuinfo")
    if cpu.exists() and "avx512_vnni" in cpu.read_text():
        return nullcontext()
    return with_variants("emulated-avx512vnni", "avx2", "portable")


def is_x86():
    return host_platform() == "linux-x86_64"
