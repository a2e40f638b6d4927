"""examples/c/describe.c, with a tiny model and with SmolVLM."""

import subprocess

import numpy as np
import pytest

from aotpack.builder import build
from aotpack.runtime import LLM, SamplingParams
from support.c_examples import example_for
from support.c_library import (
    LibraryError,
    Model,
    ShouldCancel,
    c_image,
    c_message,
    compile_example,
    unpack,
)
from support.instruction_sets import is_x86
from support.pictures import blue_circle, garden_sign, noise, saved, user
from support.reference import SMOLVLM

PICTURE = noise(40, 30)
CHAT = [
    (garden_sign(), "What word is written in the image?"),
    (blue_circle(), "What colour is the circle?"),
]

on_x86 = pytest.mark.skipif(not is_x86(), reason="compares with an x86 host")


def python_results(package, chat):
    messages, results = [], []
    with LLM(package) as llm:
        for picture, question in chat:
            messages += user(picture, question)
            results += llm.chat(messages, SamplingParams(temperature=0, max_tokens=256))
            messages.append({"role": "assistant", "content": results[-1].text})
    return results


def arguments_for(chat, folder):
    for turn, (picture, question) in enumerate(chat):
        picture.save(folder / f"{turn}.ppm")
        yield from (folder / f"{turn}.ppm", question)


@pytest.fixture(scope="module")
def smolvlm_everywhere(tmp_path_factory):
    """It takes a picture as one tile, since qemu needs a minute for each."""
    options = {"platform": "linux-x86_64,linux-aarch64,windows-x86_64"}
    path = tmp_path_factory.mktemp("smolvlm") / "model.pkg"
    return build(SMOLVLM, target_options=options, max_pixels=512 * 512, verify=False, output=path)


@pytest.fixture(scope="module")
def describe(package, tmp_path_factory):
    """describe(content) asks a tiny model about a file of those bytes."""
    folder = unpack(package("qwen3_vl"), tmp_path_factory.mktemp("describe"))
    program, file = compile_example(folder, name="describe"), folder / "a picture.ppm"

    def run(content):
        file.write_bytes(content)
        return subprocess.run([program, folder, file, "What is it?"], capture_output=True)

    return run


def test_a_ppm_as_programs_save_it_gives_pythons_answer(describe, package):
    pixels = np.asarray(PICTURE)
    expected = python_results(package("qwen3_vl"), [(PICTURE, "What is it?")])[0].text
    for content in [
        saved(PICTURE, "PPM"),
        b"P6\n# Created by GIMP\n40 30\n255\n" + pixels.tobytes(),
        b"P6\r\n40 30# from Windows\r\n255\r\n" + pixels.tobytes(),
        b"P6 40\t30\r\n# 16 bits\r\n65535\n" + (pixels * np.uint16(257)).astype(">u2").tobytes(),
    ]:
        assert describe(content).stdout.decode() == expected + "\n"


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (saved(PICTURE), b"not a binary PPM"),
        (b"", b"not a binary PPM"),
        (saved(PICTURE, "PPM")[:-1], b"cut short"),
        (b"P6 99999999999 1 255 ", b"from 1 to 65535"),
        (b"P6 402 2 255 " + bytes(402 * 2 * 3), b"aspect ratio"),
    ],
    ids=["png", "empty", "short", "wide", "thin"],
)
def test_a_bad_file_is_named(describe, content, reason):
    result = describe(content)
    assert (result.returncode, result.stdout) == (1, b"")
    assert reason in result.stderr


@pytest.mark.slow
def test_smolvlm_gives_pythons_tokens_over_two_turns(package, unpacked):
    path, messages = package(SMOLVLM, "int8"), []
    results = python_results(path, CHAT)
    assert "garden" in results[0].text.lower()
    assert "blue" in results[1].text.lower()
    with Model(unpacked(path), threads=2) as model:
        for (picture, question), result in zip(CHAT, results, strict=True):
            messages.append(c_message("user", question, c_image(picture)))
            answer = model.generate(messages)
            assert model.tokenize(messages) == result.prompt_token_ids
            assert answer.token_ids == result.token_ids
            messages.append(c_message("assistant", answer.text))


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("platform", ["linux-x86_64", "windows-x86_64"])
def test_the_example_chats_as_python_does(smolvlm_everywhere, platform, tmp_path):
    folder = unpack(smolvlm_everywhere, tmp_path / "model", "--platform", platform)
    printed = example_for(platform, folder, "describe")(folder, *arguments_for(CHAT, tmp_path))
    word, colour = (result.text for result in python_results(smolvlm_everywhere, CHAT))
    assert printed == f"{word}\n{colour}\n"
    assert "garden" in word.lower()
    assert "blue" in colour.lower()


@on_x86
@pytest.mark.slow
def test_the_example_reads_the_sign_on_arm(smolvlm_everywhere, tmp_path):
    """Arm's variants round otherwise than this host's, so its words may differ from Python's."""
    folder = unpack(smolvlm_everywhere, tmp_path / "model", "--platform", "linux-aarch64")
    describe = example_for("linux-aarch64", folder, "describe")
    assert "garden" in describe(folder, *arguments_for(CHAT[:1], tmp_path)).lower()


@pytest.mark.slow
def test_a_real_tower_is_cancelled_between_its_ops(package, unpacked):
    messages = [c_message("user", CHAT[0][1], c_image(CHAT[0][0], max_pixels=512 * 512))]
    asked, cancel_at = 0, None

    @ShouldCancel
    def should_cancel(context):
        nonlocal asked
        asked += 1
        return asked == cancel_at

    with Model(unpacked(package(SMOLVLM, "int8")), should_cancel=should_cancel) as model:
        whole = model.generate(messages, max_tokens=4).token_ids
        model.reset()
        # One tile and four steps: more questions than those come from inside the tower.
        assert asked > 16
        asked, cancel_at = 0, 8
        with pytest.raises(LibraryError, match="CANCELLED"):
            model.generate(messages, max_tokens=4)
        assert asked == 8
        assert model.generate(messages, max_tokens=4).token_ids == whole
