"""examples/python, run as a user would."""

import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from aotpack.runtime import LLM, SamplingParams
from support.pictures import noise, user
from support.pooling_checkpoints import MINILM
from support.reference import SMOLVLM

EXAMPLES = Path(__file__).parents[3] / "examples/python"
NOTES = {
    "cat.txt": "Our cat is called Biscuit.\n\nShe eats at six.",
    "house.md": "The boiler is serviced in May.\n\nThe spare key is under the blue flowerpot.",
}


def run(example, *arguments):
    command = [sys.executable, EXAMPLES / example, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.fixture
def notes(tmp_path):
    for name, text in NOTES.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def test_the_captioner_goes_on_past_a_bad_file(package, tmp_path):
    path, photo = package("qwen3_vl"), tmp_path / "a.png"
    noise(70, 40).save(photo)
    with LLM(path) as llm:
        question = user(photo, "Describe this photo in one sentence.")
        expected = llm.chat(question, SamplingParams(temperature=0, max_tokens=60))[0].text
    ended = run("caption.py", path, tmp_path / "absent.jpg", photo)
    assert ended.stdout == f"{photo}: {' '.join(expected.split())}\n"
    assert ended.returncode == 1 and "absent.jpg" in ended.stderr


def test_the_search_finds_a_passage_by_its_own_words(package, tiny_package, notes):
    ended = run("search.py", package("bert_embedder"), tiny_package, notes, "She eats at six.")
    assert (ended.returncode, ended.stderr) == (0, "")
    assert ended.stdout.startswith("[cat.txt] She eats at six.\n")


@pytest.mark.slow
def test_a_real_model_captions_a_picture(package, tmp_path):
    picture = Image.new("RGB", (400, 400), "white")
    ImageDraw.Draw(picture).ellipse((80, 80, 320, 320), "red")
    picture.save(tmp_path / "a.jpg")
    ended = run("caption.py", package(SMOLVLM, "int8"), tmp_path / "a.jpg")
    assert "red" in ended.stdout.partition(": ")[2].lower().split()


@pytest.mark.slow
def test_real_models_answer_from_the_notes(package, smollm_package, notes):
    question = "Where is the spare key?"
    ended = run("search.py", package(MINILM, "int8"), smollm_package, notes, question)
    best, _, _, answer = ended.stdout.split("\n", 3)
    assert best.startswith("[house.md] The spare key") and "flowerpot" in answer
