"""`generate --each`, and the flags that came with it."""

import json
import os
import signal
import subprocess
from pathlib import Path

import jsonschema
import pytest

from aotpack.cli import prompt_files
from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.batch.folder import files_in
from aotpack.runtime.server.image_memory import ImageMemory
from support.clips import encoded, noisy_frames, video
from support.commands import aotpack, json_lines
from support.documents import paged
from support.pictures import noise, saved, user
from support.receipts import BROKEN, SCHEMA, write_receipts
from support.server import COMMAND

GREEDY = ("--temperature", "0", "--max-tokens", "6")
PAGES = [noise(64, 64, seed) for seed in range(3)]


@pytest.fixture
def model(package):
    return package("qwen3_vl")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("schema.json").write_text(json.dumps(SCHEMA))


def write(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def answers(model, *conversations):
    with LLM(model) as llm:
        params = SamplingParams(temperature=0, max_tokens=6)
        return [each.text for each in llm.chat(list(conversations), params)]


def about_a_clip(clip):
    return [{"role": "user", "content": [video(clip), {"type": "text", "text": "a"}]}]


def each(model, place, *flags):
    result = aotpack("generate", model, "a", "--each", place, *flags)
    return result, {line["file"]: line for line in json_lines(result.stdout)}


# The real command, which kills itself with no warning when it has written half of the lines.
DYING_HALFWAY = """
import itertools, os, signal
from aotpack.cli.main import main
from aotpack.runtime.batch.results import Results
write, count = Results.write, itertools.count(1)
def write_and_die(*arguments):
    write(*arguments)
    if next(count) == 10:
        os.kill(os.getpid(), signal.SIGKILL)
Results.write = write_and_die
main()
"""


def test_a_folder_of_receipts_becomes_json_lines_and_survives_a_kill(model):
    names, output = write_receipts(Path("receipts")), Path("receipts.jsonl")
    arguments = ["generate", str(model), "What shop, and what total?", "--each", "receipts"]
    arguments += ["--json-schema", "schema.json", "--seed", "1", "-o", str(output)]

    killed = subprocess.run([*COMMAND[:2], DYING_HALFWAY, *arguments], timeout=300)
    first_half = output.read_text()
    assert killed.returncode == -signal.SIGKILL and len(json_lines(first_half)) == 10
    output.write_text(first_half + first_half[:70])  # as if it had died within the next line

    resumed = aotpack(*arguments)
    assert (
        resumed.exit_code == 0 and "20 of 20 done (10 in earlier runs), 1 failed" in resumed.stderr
    )
    assert output.read_text().startswith(first_half)
    lines = json_lines(output.read_text())
    assert sorted(line["file"] for line in lines) == [f"receipts/{name}" for name in names]
    for line in lines:
        if line["file"].endswith(BROKEN):
            assert line["answer"] is None and "unreadable PNG" in line["error"]
        else:
            assert line["error"] is None
            jsonschema.validate(line["answer"], SCHEMA)


def test_each_file_gets_the_answer_that_it_would_get_alone(model):
    clip = encoded(noisy_frames(4, 64, 64))
    write({"in/a.png": saved(PAGES[0]), "in/b.tif": paged("TIFF", *PAGES), "in/below/c": clip})
    expected = answers(
        model, user(PAGES[0], "a"), user(PAGES[0], PAGES[2], "a"), about_a_clip(clip)
    )
    _, lines = each(model, "in", "--pages", "1,3", *GREEDY)
    assert [lines[name]["answer"] for name in sorted(lines)] == expected
    assert len(set(expected)) == 3


def test_generate_and_chat_take_clips_and_pages(model):
    write({"a.mp4": encoded(noisy_frames(4, 64, 64)), "b.tif": paged("TIFF", *PAGES)})
    clip, page = answers(model, about_a_clip(Path("a.mp4")), user(PAGES[1], "a"))
    assert aotpack("generate", model, "a", "--video", "a.mp4", *GREEDY).stdout == clip + "\n"
    assert aotpack("chat", model, *GREEDY, stdin="/video a.mp4\na\n").stdout == clip + "\n"
    assert (
        aotpack("chat", model, *GREEDY, stdin="/video\n/video 'a.mp4' \na\n").stdout == clip + "\n"
    )
    flags = ("--image", "b.tif", "--pages", "2", *GREEDY)
    assert aotpack("generate", model, "a", *flags).stdout == page + "\n"


def test_a_log_in_the_folder_is_no_input(model):
    write({"in/a.png": saved(PAGES[0])})
    command = [*COMMAND, "generate", model, "a", "--each", "in", "-o", "out.jsonl", *GREEDY]
    with Path("in/nohup.out").open("w") as log:
        subprocess.run(command, stderr=log, check=True)
    assert [line["file"] for line in json_lines(Path("out.jsonl").read_text())] == ["in/a.png"]


def test_the_limit_on_pages_can_be_set(model):
    write({"in/b.tif": paged("TIFF", *PAGES)})
    _, lines = each(model, "in", "--limit-mm-per-prompt", '{"image": 2}', *GREEDY)
    assert "3 pages, and the limit is 2" in lines["in/b.tif"]["error"]


def test_litter_is_skipped_and_nothing_else_is():
    litter = (".DS_Store", "._a.png", "Thumbs.db", "IMG_1.AAE", "__MACOSX/a.png", "@eaDir/b/c.png")
    kept = (".hidden.png", "a.png", "below/b.png", "no ending", "notes.txt")
    write({f"in [1]/{name}": b"" for name in litter + kept})
    Path("in [1]/below/loop").symlink_to("..")
    Path("in [1]/gone.png").symlink_to("nowhere")
    found = {str(path.relative_to("in [1]")) for path in files_in("in [1]")}
    assert found == {*kept, "gone.png"}
    Path("in [1]/below/loop").unlink()
    assert [path.name for path in files_in("in*/**/[.abc]*.png")] == [
        ".hidden.png",
        "a.png",
        "b.png",
    ]


def test_odd_files_fail_by_name_and_their_names_stay_text(model):
    write({"in/a.png": saved(PAGES[0]), "in/\x1b[2J\n.png": b"text"})
    os.mkfifo("in/pipe")
    result, lines = each(model, "in/**", *GREEDY)  # which matches the folder, and each file again
    assert len(result.stdout.splitlines()) == 3 and result.exit_code == 0
    assert "not a regular file" in lines["in/pipe"]["error"]
    assert "not an image" in lines["in/\x1b[2J\n.png"]["error"]
    assert r"in/\x1b[2J\n.png" in result.stderr
    assert r"\x1b[2J" in aotpack("generate", model, "a", "--image", "\x1b[2J").stderr


def test_a_later_run_adds_new_files_and_refuses_another_question_or_picture(model):
    output, flags = Path("out.jsonl"), ("-o", "out.jsonl", "--json-schema", "schema.json")
    write({"a.png": saved(PAGES[0])})
    each(model, ".", *flags)
    write({"b.png": saved(PAGES[1])})
    assert each(model, ".", *flags, "--max-num-seqs", "2")[0].exit_code == 0
    before = output.read_text()
    assert [line["file"] for line in json_lines(before)] == ["a.png", "b.png"]

    for changed in (("--system", "b"), ("--max-pixels", "4096"), ("--seed", "0")):
        assert "line 1 of out.jsonl is not" in each(model, ".", *flags, *changed)[0].stderr
    write({"b.png": saved(PAGES[2])})
    assert "line 2 of out.jsonl is not" in each(model, ".", *flags)[0].stderr
    assert output.read_text() == before


def test_pictures_wait_for_memory_and_are_not_refused(model, monkeypatch):
    refusals, full = [], ImageMemory._full
    monkeypatch.setattr(ImageMemory, "_full", lambda self: refusals.append(1) or full(self))
    write({f"in/{seed}.png": saved(noise(128, 128, seed)) for seed in range(12)})
    _, lines = each(model, "in", "--image-memory", "800K", *GREEDY)
    assert refusals and [line["error"] for line in lines.values()] == [None] * 12


def test_an_answer_that_was_cut_short_is_no_answer(model):
    write({"in/a.png": saved(PAGES[0])})
    result, lines = each(model, "in", "--json-schema", "schema.json", *GREEDY)
    assert lines["in/a.png"]["answer"] is None and "cut short" in lines["in/a.png"]["error"]
    assert result.exit_code == 1 and "every input failed" in result.stderr
    alone = aotpack("generate", model, "a", "--json-schema", "schema.json", *GREEDY)
    assert alone.exit_code == 1 and "cut short" in alone.stderr


def test_what_would_fail_every_file_is_one_message(model, tiny_package):
    write({"in/a.png": saved(PAGES[0]), "odd.json": b'{"type": "colour"}'})
    for (result, lines), message in [
        (each(model, "in/*.jpg"), "no file in in/*.jpg"),
        (each(tiny_package, "in"), "takes only text"),
        (each(model, "in", "--json-schema", "odd.json"), "colour"),
        (each(model, "in", "--pages", "3-1"), "pages must be like"),
        (each(model, "in", "--raw"), "does not go with"),
    ]:
        assert result.exit_code and not lines and message in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_one_answer_fits_a_schema_however_that_was_saved(encoding, tiny_package):
    Path("schema.json").write_text(json.dumps(SCHEMA, indent=1), encoding, newline="\r\n")
    result = aotpack("generate", tiny_package, "a", "--json-schema", "schema.json", "--seed", "1")
    jsonschema.validate(json.loads(result.stdout), SCHEMA)


@pytest.mark.parametrize(
    ("text", "message"),
    [("{,}", "line 1 column 2"), ("[]", "object"), (" " * (2 << 20), "1.0 MiB")],
    ids=["broken", "list", "large"],
)
def test_a_bad_schema_is_named_before_the_package_is_opened(text, message):
    Path("schema.json").write_text(text)
    assert message in aotpack("generate", "none.pkg", "a", "--json-schema", "schema.json").stderr


def test_a_prompt_may_come_from_standard_input(tiny_package):
    expected = aotpack("generate", tiny_package, "é\nb", "--json", *GREEDY).stdout
    piped = aotpack("generate", tiny_package, "-", "--json", *GREEDY, stdin="\ufeffé\r\nb\r\n")
    assert piped.stdout == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"\n", "no prompt"), ("a".encode("utf-16"), "not UTF-8"), (b"a" * 11, "over 10 characters")],
)
def test_standard_input_that_is_no_prompt_is_named(data, message, monkeypatch):
    monkeypatch.setattr(prompt_files, "MAX_PROMPT_CHARACTERS", 10)
    assert message in aotpack("generate", "none.pkg", "-", stdin=data).stderr
