"""aotpack.dll and the C examples, under Wine."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from aotpack.builder import build
from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.package import Package
from aotpack.targets.cpu.run.libraries import missing_features
from support.c_examples import compile_for_windows, example_for, run_in_wine
from support.c_library import run_tool, unpack
from support.instruction_sets import is_x86
from support.pictures import noise, user

WINDOWS = "windows-x86_64"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not is_x86(), reason="Wine emulates no CPU")]


@pytest.fixture(scope="module")
def built(checkpoint, tmp_path_factory):
    """built(name, weights) is a package for Linux and Windows, and its folder for Windows."""

    def get(name, weights):
        place, options = tmp_path_factory.mktemp(name), {"platform": f"linux-x86_64,{WINDOWS}"}
        path = place / "model.pkg"
        build(checkpoint(name), weights=weights, target_options=options, output=path)
        return path, unpack(path, place / "modèle 模型", "--platform", WINDOWS)

    return get


@pytest.fixture(scope="module")
def vision(built):
    return built("qwen3_vl", "f32")


@pytest.fixture(scope="module")
def app(vision):
    return compile_for_windows(vision[1], Path(__file__).with_name("windows_app.c"))


def test_generate_takes_and_gives_utf8(vision):
    path, folder = vision
    with LLM(path, threads=1) as llm:
        (result,) = llm.generate(["Il était 一次"], SamplingParams(temperature=0, max_tokens=24))
    assert example_for(WINDOWS, folder)(folder, "Il était 一次", "24") == result.text + "\n"


def test_describe_gives_pythons_answer(vision, tmp_path):
    (path, folder), picture = vision, noise(60, 40)
    picture.save(tmp_path / "été.ppm")
    with LLM(path, threads=1) as llm:
        (result,) = llm.chat(user(picture, "What?"), SamplingParams(temperature=0, max_tokens=256))
    describe = example_for(WINDOWS, folder, "describe")
    assert describe(folder, tmp_path / "été.ppm", "What?") == result.text + "\n"


def test_embed_gives_pythons_embedding(built):
    path, folder = built("xlm_roberta_embedder", "f32")
    with LLM(path, threads=1) as llm:
        (expected,) = llm.embed(["A café."])
    found = json.loads(example_for(WINDOWS, folder, "embed")(folder, "A café."))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("weights", ["f32", "int8"])
def test_each_variant_starts_threads_maps_the_weights_and_can_be_cancelled(built, weights):
    path, folder = built("qwen3", weights)
    app = compile_for_windows(folder, Path(__file__).with_name("windows_app.c"))
    missing = missing_features(Package.open(path))
    params = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    for variant in (name for name, features in missing.items() if not features and name != "amx"):
        lines = run_in_wine(app, folder, f"windows-{variant}").splitlines()
        opened, tokens, closed = (list(map(int, line.split())) for line in lines)
        threads, may_write, mapped_bytes = opened
        assert (threads, may_write) == (3, False)
        assert mapped_bytes >= (folder / "cpu/weights.bin").stat().st_size
        assert closed == [0, True, 0]
        with LLM(path, device=variant, threads=1) as llm:
            assert tokens == llm.generate([list(range(300))], params)[0].token_ids


def test_what_cannot_be_opened_is_named(vision, app, unpacked, tmp_path):
    def refusal(folder):
        return run_in_wine(app, folder, "windows-portable")

    path, folder = vision
    assert re.match(r"cannot read Z:.*\\模型: .*\(error 2\)$", refusal(tmp_path / "模型"))
    assert "is not a folder. Give the one that `aotpack unpack`" in refusal(path)
    advice = f"is for linux-x86_64. Build and unpack it with --platform {WINDOWS}"
    assert advice in refusal(unpacked(path))
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "cpu/weights.bin").write_bytes(b"short")
    assert "weights.bin is damaged: its size is wrong" in refusal(copy)


def test_it_needs_only_the_systems_libraries_and_exports_only_its_header(vision):
    folder = vision[1]
    for file in (*folder.glob("cpu/*/*.dll"), folder / "aotpack.dll"):
        headers = run_tool("objdump", "-p", file).decode()
        needed = re.findall(r"DLL Name: (\S+)", headers)
        assert {name for name in needed if not name.startswith("api-ms-win-crt-")} == {
            "KERNEL32.dll"
        }
    declared = re.findall(r"AOTPACK_API .*\b(aotpack_\w+)\(", (folder / "aotpack.h").read_text())
    assert re.findall(r"^\t\[ *\d+\] (\w+)$", headers, re.M) == sorted(declared)
