"""The C example, built against an unpacked package: here, and on other CPUs under qemu."""

import struct
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from aotpack.builder import build
from aotpack.cli.main import main
from aotpack.runtime import LLM, SamplingParams
from aotpack.targets.cpu.build.toolchain import run_zig
from support.c_examples import example_for
from support.c_library import EXAMPLE, compile_example, run_tool, unpack
from support.instruction_sets import is_x86
from support.packages import altered

PROMPT, TOKENS = "Il était une fois", 24

on_x86 = pytest.mark.skipif(not is_x86(), reason="compares with an x86 host")


def python_answer(package, device=None):
    with LLM(package, device=device, threads=1) as llm:
        return (
            llm.generate([PROMPT], SamplingParams(temperature=0, max_tokens=TOKENS))[0].text + "\n"
        )


def example_answer(*command, folder):
    return run_tool(*command, folder, PROMPT, str(TOKENS)).decode()


@pytest.fixture(scope="module")
def example(tiny_package, tmp_path_factory):
    return compile_example(unpack(tiny_package, tmp_path_factory.mktemp("example")))


@pytest.fixture(scope="module")
def everywhere(checkpoint, tmp_path_factory):
    options = {"platform": "linux-x86_64,linux-aarch64,macos-arm64"}
    path = tmp_path_factory.mktemp("everywhere") / "model.pkg"
    return build(checkpoint("qwen3"), weights="f32", target_options=options, output=path)


def test_the_example_streams_pythons_greedy_answer(example, tiny_package):
    assert example_answer(example, folder=example.parent) == python_answer(tiny_package)


def test_the_example_reports_an_error(example, tmp_path):
    result = subprocess.run([example, tmp_path, "Hello"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"cannot read {tmp_path}/model.bin" in result.stderr


def test_a_cpp_app_runs_two_handles_on_small_stacks(example, tiny_package, tmp_path):
    folder, source = example.parent, Path(__file__).with_name("app.cpp")
    strictly = ("-std=c++11", "-pedantic", "-Wall", "-Wextra", "-Werror", "-pthread")
    linking = (f"-L{folder}", "-laotpack", f"-Wl,-rpath,{folder}")
    run_tool("g++", *strictly, source, f"-I{folder}", *linking, "-o", tmp_path / "app")
    assert run_tool(tmp_path / "app", ".", cwd=folder).decode() == python_answer(tiny_package) * 2


@on_x86
@pytest.mark.parametrize(("cpu", "variant"), [("Haswell", "avx2"), ("Nehalem", "portable")])
def test_an_older_x86_gets_its_own_variant(example, tiny_package, cpu, variant):
    answer = example_answer("qemu-x86_64", "-cpu", cpu, example, folder=example.parent)
    assert answer == python_answer(tiny_package, variant)


@on_x86
@pytest.mark.parametrize("cpu", ["Haswell", "Nehalem"])
def test_a_wrong_list_of_features_is_an_error_and_no_crash(example, tiny_package, tmp_path, cpu):
    def forget_features(manifest):
        for library in manifest["target_settings"]["libraries"]:
            library["features"] = []

    folder = unpack(altered(tiny_package, tmp_path / "a.pkg", forget_features), tmp_path / "a")
    with pytest.raises(AssertionError, match=r"(?s)exit status 1\b.*this CPU lacks instructions"):
        example_answer("qemu-x86_64", "-cpu", cpu, example, folder=folder)


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["cortex-a53", "cortex-a76"])
def test_arm_answers_as_x86_does(everywhere, tmp_path, cpu):
    folder = unpack(everywhere, tmp_path, "--platform", "linux-aarch64")
    generate = example_for("linux-aarch64", folder, cpu=cpu)
    assert generate(folder, PROMPT, str(TOKENS)) == python_answer(everywhere)


@on_x86
@pytest.mark.slow
def test_another_platforms_folder_is_refused_by_name(everywhere, example, unpacked):
    folder = unpacked(everywhere, "--platform", "linux-aarch64")
    result = subprocess.run([example, folder, "Hello"], capture_output=True, text=True)
    assert (
        "is for linux-aarch64. Build and unpack it with --platform linux-x86_64." in result.stderr
    )


@pytest.mark.slow
def test_the_example_links_for_macos(everywhere, tmp_path):
    folder = unpack(everywhere, tmp_path, "--platform", "macos-arm64")
    linking = ("-O2", "-s", f"-L{folder}", "-laotpack", "-o", "generate")
    run_zig(["cc", "-target", "aarch64-macos", f"-I{folder}", str(EXAMPLE), *linking], folder)
    program = (folder / "generate").read_bytes()
    assert struct.unpack_from("<II", program) == (0xFEEDFACF, 0x0100000C)  # Mach-O, for arm64
    assert b"@rpath/libaotpack.dylib" in program


def oldest_macos(library):
    """From a Mach-O file's LC_BUILD_VERSION, as (major, minor)."""
    (count,), at = struct.unpack_from("<I", library, 16), 32
    for _ in range(count):
        command, size = struct.unpack_from("<II", library, at)
        if command == 0x32:
            return struct.unpack_from("<BH", library, at + 13)[::-1]
        at += size
    return None


@pytest.mark.slow
def test_the_macos_libraries_ask_for_macos_11(everywhere, unpacked):
    folder = unpacked(everywhere, "--platform", "macos-arm64")
    files = [folder / "libaotpack.dylib", *folder.glob("cpu/*/*")]
    assert [oldest_macos(file.read_bytes()) for file in files] == [(11, 0)] * 2


@on_x86
@pytest.mark.slow
def test_unpack_takes_one_platform_and_the_hosts_by_default(everywhere, unpacked):
    for flags, platform in [((), "linux-x86_64"), (("--platform", "macos-arm64"), "macos-arm64")]:
        code = unpacked(everywhere, *flags).glob("cpu/*/*")
        assert {file.parent.name for file in code} == {platform}


@on_x86
@pytest.mark.slow
def test_unpack_takes_the_only_platform_and_otherwise_asks(everywhere, tmp_path):
    def without(*platforms):
        def drop(manifest):
            libraries = manifest["target_settings"]["libraries"]
            libraries[:] = [each for each in libraries if each["platform"] not in platforms]

        return altered(everywhere, tmp_path / f"{len(platforms)}.pkg", drop)

    folder = unpack(without("linux-x86_64", "linux-aarch64"), tmp_path / "mac")
    assert [file.name for file in folder.glob("libaotpack*")] == ["libaotpack.dylib"]
    result = CliRunner().invoke(main, ["unpack", str(without("linux-x86_64")), str(tmp_path / "x")])
    assert "Give --platform one of: linux-aarch64, macos-arm64" in result.stderr
