"""The static library that CMake builds from `aotpack unpack --sources`, as an app's would."""

import re
import shutil
from pathlib import Path

import pytest

from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.package import Package
from aotpack.targets.cpu.build.library import LANGUAGE_FLAGS, static_sources
from aotpack.targets.cpu.run.libraries import missing_features
from support.c_library import LibraryError, Model, Status, c_image, c_message, run_tool, unpack
from support.instruction_sets import is_x86
from support.pictures import noise, user
from support.sanitizers import FUZZER_LINKING, SANITIZER_FLAGS, run_fuzzer

PICTURE, QUESTION, TOKENS = noise(60, 40), "What is it?", 12  # as in open_asset.c
HERE = Path(__file__).parent
MUSL_HEADERS = "/usr/include/x86_64-linux-musl"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not is_x86(), reason="it builds on x86")]


def build(sources, folder, *settings):
    for program in ("clang", "ninja"):
        run_tool(program, "--version")
    run_tool("cmake", "-GNinja", "-S", sources, "-B", folder, "-DCMAKE_C_COMPILER=clang", *settings)
    run_tool("cmake", "--build", folder, "--parallel", "2")
    return folder / "libaotpack.a"


def python_tokens(package, device=None):
    params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    with LLM(package, device=device, threads=1) as llm:
        return llm.chat(user(PICTURE, QUESTION), params)[0].token_ids


def c_tokens(model):
    prompt = [c_message("user", QUESTION, c_image(PICTURE))]
    return model.generate(prompt, max_tokens=TOKENS, ignore_eos=True).token_ids


def as_asset(sources, folder, offset):
    """The model's data between other bytes, as (path, offset, length)."""
    data = (sources / "model.data").read_bytes()
    (folder / "app.apk").write_bytes(b"\xff" * offset + data + b"\xff" * 100)
    return folder / "app.apk", offset, len(data)


def ask(*command, asset):
    page, variant, *ids = run_tool(*command, *map(str, asset), input=PICTURE.tobytes()).split()
    return int(page), variant.decode(), list(map(int, ids))


@pytest.fixture(scope="module")
def vision_package(package):
    return package("qwen3_vl", "int8")


@pytest.fixture(scope="module")
def sources(vision_package, tmp_path_factory):
    return unpack(vision_package, tmp_path_factory.mktemp("static") / "my modèle", "--sources")


@pytest.fixture(scope="module")
def archive(sources, tmp_path_factory):
    """An app's own flags must not change the answers."""
    return build(sources, tmp_path_factory.mktemp("host"), "-DCMAKE_C_FLAGS=-O0 -ffast-math")


@pytest.fixture(scope="module")
def library(archive):
    """Inside a shared library, as in an Android app."""
    whole = ("-Wl,--whole-archive", archive, "-Wl,--no-whole-archive")
    run_tool("gcc", "-shared", *whole, "-Wl,-z,defs", "-lm", "-o", archive.with_name("libapp.so"))
    return archive.with_name("libapp.so")


def test_each_variant_gives_pythons_tokens(vision_package, sources, library):
    missing = missing_features(Package.open(vision_package))
    for variant in (name for name, features in missing.items() if not features):
        with Model(sources, library, variant=variant.encode(), threads=2) as model:
            assert c_tokens(model) == python_tokens(vision_package, variant), variant


def test_it_loads_no_code_and_each_symbol_is_in_its_own_namespace(archive):
    table = run_tool("nm", "--extern-only", archive).decode()
    symbols = re.findall(r"^[0-9a-f ]{16} (\w) (\S+)$", table, re.M)
    defined = [name for kind, name in symbols if kind != "U"]
    assert "aotpack_open_fd" in defined
    assert not [name for name in defined if not name.startswith("aotpack_")]
    assert len(set(defined)) == len(defined)
    assert not [name for _, name in symbols if name.startswith("dl")]


@pytest.mark.parametrize(("offset", "is_mapped"), [(0, True), (4096 + 192, True), (1004, False)])
def test_an_asset_is_mapped_if_it_is_aligned_and_otherwise_copied(
    vision_package, sources, library, tmp_path, offset, is_mapped
):
    path, *span = as_asset(sources, tmp_path, offset)
    with path.open("rb") as file:
        model = Model(None, library, (file.fileno(), *span))
        assert file.tell() == 0
    with model:
        assert (str(path) in Path("/proc/self/maps").read_text()) == is_mapped
        assert c_tokens(model) == python_tokens(vision_package)
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_wrong_descriptor_offset_or_length_is_named(sources, library, tmp_path):
    path, offset, length = as_asset(sources, tmp_path, 128)
    with path.open("rb") as file:
        for asset, message in [
            ((-1, offset, length), "UNREADABLE: .* Bad file descriptor"),
            ((file.fileno(), 0, length), "DAMAGED: the data at byte 0 .* no header"),
            ((file.fileno(), offset, length + 1), "DAMAGED: .* size is wrong"),
            ((file.fileno(), offset, length + 101), "INVALID_ARGUMENT: .* past the end"),
        ]:
            with pytest.raises(LibraryError, match=message):
                Model(None, library, asset)


def test_an_asset_that_is_overwritten_fails_the_call(sources, library, tmp_path):
    path, *span = as_asset(sources, tmp_path, 128)
    with path.open("r+b") as file, Model(None, library, (file.fileno(), *span)) as model:
        file.truncate(span[1])
        with pytest.raises(LibraryError, match=r"DAMAGED: .* overwritten"):
            c_tokens(model)


def test_another_models_data_is_refused(library, tiny_package, unpacked):
    with pytest.raises(LibraryError, match=r"UNSUPPORTED: .* not of the model that this library"):
        Model(unpacked(tiny_package, "--sources"), library)


def test_with_musl_each_x86_takes_its_variant(vision_package, sources, tmp_path):
    run_tool("musl-gcc", "--version")
    flags = f"-DCMAKE_C_FLAGS=-nostdlibinc -isystem {MUSL_HEADERS}"
    archive, program = build(sources, tmp_path, flags), tmp_path / "app"
    run_tool("musl-gcc", "-static", HERE / "open_asset.c", "-I", sources, archive, "-o", program)
    asset = as_asset(sources, tmp_path, 5000)
    assert ask(program, asset=asset)[2] == python_tokens(vision_package)
    for cpu, variant in [("Haswell", "avx2"), ("Nehalem", "portable")]:
        answer = ask("qemu-x86_64", "-cpu", cpu, program, asset=asset)
        assert answer[1:] == (variant, python_tokens(vision_package, variant))


def test_with_16_kb_pages_each_arm_takes_its_variant(package, tmp_path):
    """As a part of an app's own project. In f32, the two architectures give the same tokens."""
    for program in ("aarch64-linux-gnu-gcc", "ld.lld"):
        run_tool(program, "--version")
    path = package("qwen3_vl")
    sources = unpack(path, tmp_path / "model", "--sources")
    shutil.copy(HERE / "open_asset.c", tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\n"
        "project(app LANGUAGES C)\n"
        "add_subdirectory(model aotpack)\n"
        "add_executable(app open_asset.c)\n"
        "target_link_libraries(app PRIVATE aotpack)\n"
    )
    build(
        *(tmp_path, tmp_path / "build", "-DCMAKE_SYSTEM_NAME=Linux"),
        "-DCMAKE_C_COMPILER_TARGET=aarch64-linux-gnu",
        "-DCMAKE_EXE_LINKER_FLAGS=-static -fuse-ld=lld -Wl,-z,max-page-size=16384",
    )
    program, expected = tmp_path / "build" / "app", python_tokens(path)
    segments = run_tool("readelf", "-lW", program).decode()
    assert set(re.findall(r"LOAD.* (0x\w+)$", segments, re.M)) == {"0x4000"}
    asset = as_asset(sources, tmp_path, 3 * 4096 + 64)
    for cpu, variant in [("cortex-a53", "neon"), ("cortex-a76", "dotprod"), ("max", "i8mm")]:
        answer = ask("qemu-aarch64", "-cpu", cpu, "-p", "16384", program, asset=asset)
        assert answer == (16384, variant, expected)


def test_damaged_data_and_failed_allocations_under_the_sanitizers(sources, archive, tmp_path):
    """The archive gives only the variants, since all else is defined before it."""
    flags = (*LANGUAGE_FLAGS, *SANITIZER_FLAGS, "-I", sources / "generated", *FUZZER_LINKING)
    inputs = (HERE / "fuzz_data_file.c", HERE / "fuzzing.c", *static_sources(), archive, "-lm")
    run_tool("gcc", *flags, *inputs, "-o", fuzzer := tmp_path / "fuzzer")
    statuses = run_fuzzer(fuzzer, "damaged", sources, 3000)
    assert statuses >= {Status.OK, Status.DAMAGED, Status.INVALID_ARGUMENT}
    assert run_fuzzer(fuzzer, "memory", sources, 100) == {Status.OK, Status.OUT_OF_MEMORY}


def test_a_second_model_with_int4_experts_and_recurrent_layers(package, library, tmp_path):
    """It lies in a shared library of its own, which is loaded after the first model's."""
    path = package("qwen3_5_moe", "int4")
    sources, program = unpack(path, tmp_path / "model", "--sources"), tmp_path / "app"
    inputs = (HERE / "open_asset.c", "-I", sources, build(sources, tmp_path / "build"), "-lm")
    run_tool("gcc", "-shared", "-fPIC", "-Wl,-Bsymbolic", *inputs, "-o", tmp_path / "second.so")
    run_tool("gcc", "-Wl,--no-as-needed", library, tmp_path / "second.so", "-o", program)
    assert ask(program, asset=as_asset(sources, tmp_path, 0))[2] == python_tokens(path)
