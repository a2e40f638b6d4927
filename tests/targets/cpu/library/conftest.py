import functools
from pathlib import Path

import pytest

from aotpack.targets.cpu.build.library import LANGUAGE_FLAGS, shared_sources
from support.c_library import run_tool, unpack
from support.sanitizers import FUZZER_LINKING, SANITIZER_FLAGS, run_fuzzer


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    """unpacked(path, *flags) is that package's folder, which tests must leave as it is."""
    return functools.cache(
        lambda path, *flags: unpack(path, tmp_path_factory.mktemp("unpacked"), *flags)
    )


@pytest.fixture(scope="session")
def sanitized(tmp_path_factory):
    """sanitized(name) is the program NAME.c with the library's sources, under the sanitizers."""
    folder = tmp_path_factory.mktemp("sanitized")
    flags = (*LANGUAGE_FLAGS, *SANITIZER_FLAGS)
    run_tool("gcc", *flags, "-c", *shared_sources("linux"), cwd=folder)

    @functools.cache
    def link(name, *more):
        source, objects = Path(__file__).with_name(f"{name}.c"), folder.glob("*.o")
        run_tool("gcc", *flags, *more, source, *objects, "-lm", "-ldl", "-o", folder / name)
        return folder / name

    return link


@pytest.fixture
def fuzz(sanitized, tmp_path_factory):
    """fuzz(package, mode, rounds, fuzzer) is the statuses that came back. See fuzzing.h."""

    def run(package, mode, rounds, fuzzer="fuzz"):
        program = sanitized(fuzzer, *FUZZER_LINKING, Path(__file__).with_name("fuzzing.c"))
        folder = package if package.is_dir() else unpack(package, tmp_path_factory.mktemp("fuzzed"))
        return run_fuzzer(program, mode, folder, rounds)

    return run
