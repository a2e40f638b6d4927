"""Compiles a C program against an unpacked folder, and runs it here, under qemu or under Wine."""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from aotpack.targets.cpu.build.toolchain import PLATFORMS, run_zig
from aotpack.targets.cpu.run.libraries import host_platform
from support.c_library import EXAMPLE, compile_example, run_tool

ARM_ROOT = ("-L", "/usr/aarch64-linux-gnu")


def example_for(platform, folder, name="generate", cpu="cortex-a76"):
    """A function from the arguments of examples/c/NAME.c to its output, as text.

    `folder` was unpacked for `platform`, and receives the program. `cpu` is what qemu emulates.
    """
    if platform == host_platform():
        program = compile_example(folder, name=name)
        return lambda *arguments: run_tool(program, *arguments).decode()
    if platform == "linux-aarch64":
        program = compile_example(folder, "aarch64-linux-gnu-gcc", name)
        return functools.partial(run_on_arm, program, cpu=cpu)
    assert platform == "windows-x86_64", f"nothing here runs {platform}"
    return functools.partial(run_in_wine, compile_for_windows(folder, EXAMPLE.with_stem(name)))


def run_on_arm(program, *arguments, cpu):
    return run_tool("qemu-aarch64", *ARM_ROOT, "-cpu", cpu, program, *arguments).decode()


def compile_for_windows(folder, source):
    program = folder / f"{source.stem}.exe"
    target = ("-target", PLATFORMS["windows-x86_64"].triple)
    flags = ("-O2", "-s", "-std=c99", "-Wall", "-Wextra", "-Werror", "-I.")
    inputs = (str(source), str(EXAMPLE.with_name("utf8.manifest")), "aotpack.lib")
    run_zig(["cc", *target, *flags, *inputs, "-o", program.name], folder)
    return program


def run_in_wine(program, *arguments, **options):
    """A `Path` becomes a Windows path."""
    arguments = (windows_path(each) if isinstance(each, Path) else each for each in arguments)
    output = run_tool("wine", program, *arguments, env=_wine_environment(), **options)
    return output.decode().replace("\r\n", "\n")


def windows_path(path):
    return "Z:" + str(path.absolute()).replace("/", "\\")


@functools.cache
def _wine_environment():
    prefix = tempfile.mkdtemp(prefix="aotpack-wine-")
    environment = os.environ | {
        "WINEPREFIX": prefix,
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree=;mshtml=",  # or it offers to download Mono and Gecko
        "LC_ALL": "C.UTF-8",
    }
    atexit.register(_remove_prefix, environment)
    return environment


def _remove_prefix(environment):
    if shutil.which("wineserver"):
        subprocess.run(["wineserver", "--wait"], env=environment, check=False)
    shutil.rmtree(environment["WINEPREFIX"])
