import fcntl
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.batch import runner
from aotpack.runtime.batch.request_file import RequestFile
from aotpack.runtime.batch.results import Results
from aotpack.runtime.engine.core import Engine
from support.commands import aotpack, json_lines
from support.pictures import asking_about, noise, user

INPUT, OUTPUT = Path("in.jsonl"), Path("out.jsonl")
GREEDY = {"temperature": 0, "max_tokens": 4}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def request(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": f"é {custom_id}"} | GREEDY
    line = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(line, ensure_ascii=False)


def numbered(count):
    return [request(str(number)) for number in range(count)]


def run(model, lines=None, *flags):
    if lines:
        INPUT.write_text("\n".join(lines) + "\n", "utf-8")
    return aotpack("run-batch", model, "-i", INPUT, "-o", OUTPUT, *flags)


def results():
    return json_lines(OUTPUT.read_text())


def bodies():
    return {line["custom_id"]: line["response"]["body"] for line in results()}


def done():
    return sorted(line["custom_id"] for line in results())


def test_chat_and_completions_give_the_apis_answers_in_openais_form(tiny_package):
    chat = request("chat", "/v1/chat/completions", messages=user("a"), model="mine", **GREEDY)
    result = run(tiny_package, [chat, request("text")], "--served-model-name", "mine")
    assert (result.exit_code, result.stdout) == (0, "") and "2 of 2 done" in result.stderr
    with LLM(tiny_package) as llm:
        (answer,) = llm.chat(user("a"), SamplingParams(**GREEDY))
        (continuation,) = llm.generate("é text", SamplingParams(**GREEDY))
    assert bodies()["chat"]["choices"][0]["message"]["content"] == answer.text
    assert bodies()["text"]["choices"][0]["text"] == continuation.text
    for line in results():
        assert list(line) == ["id", "custom_id", "response", "error"]
        assert (line["response"]["status_code"], line["error"]) == (200, None)


def test_embeddings_scores_and_ranks(package):
    run(embedder := package("bert_embedder"), [
        request("embed", "/v1/embeddings", input=["a", "b"]),
        request("score", "/v1/score", text_1="a", text_2="b"),
        request("rank", "/rerank", query="a", documents=["b", "a"]),
    ])  # fmt: skip
    with LLM(embedder) as llm:
        a, b = llm.embed(["a", "b"])
    assert np.allclose([each["embedding"] for each in bodies()["embed"]["data"]], [a, b])
    assert bodies()["score"]["data"][0]["score"] == pytest.approx(a @ b, abs=1e-5)
    assert [each["index"] for each in bodies()["rank"]["results"]] == [1, 0]


def test_a_picture_is_read_only_where_the_flags_allow(package, tmp_path):
    noise(64, 64).save(path := tmp_path / "a.png")
    lines = [request("a", "/v1/chat/completions", messages=asking_about(path.as_uri()), **GREEDY)]
    assert "--allowed-local-media-path" in run(package("qwen3_vl"), lines).stderr
    OUTPUT.unlink()
    assert run(package("qwen3_vl"), lines, "--allowed-local-media-path", ".").exit_code == 0


def test_a_bad_line_is_recorded_with_its_number_and_the_rest_go_on(tiny_package):
    bad = [
        ('{"custom_id": "a", "url"', 400, "not valid JSON"),
        ("[1]", 400, "JSON object"),
        (request(None), 400, "custom_id"),
        ('{"custom_id": 1e999, "url": "/v1/completions"}', 400, "custom_id"),
        (request("a").replace("POST", "GET"), 400, "POST"),
        (request("a", "/v1/images"), 404, "/v1/chat/completions"),
        ('{"custom_id": "a", "url": "/v1/completions"}', 400, "body must be"),
        (request("a", prompt="a", n="many"), 400, "n: "),
        (request("a", prompt="a", best_of=2), 400, "best_of is not supported"),
        (request("a", prompt="a", stream=True), 400, "cannot stream"),
        (request("a", prompt="a", model="other"), 404, "does not exist"),
        (request("a", "/v1/embeddings", input="a"), 400, "embed"),
        (request("a", prompt="a" * 3000), 413, "--max-body-size"),
    ]
    lines = ["", *(line for line, _, _ in bad), request("good")]
    result = run(tiny_package, lines, "--max-body-size", "1K")
    assert result.exit_code == 0 and "14 of 14 done, 13 failed" in result.stderr
    failed = {line["error"]["line"]: line for line in results() if line["error"]}
    for number, (_, status, message) in enumerate(bad, 2):
        assert failed[number]["response"]["status_code"] == status
        assert message in failed[number]["error"]["message"]
    assert bodies()["good"]["choices"]


@pytest.mark.parametrize(
    "data",
    [
        b"",
        request("a").encode("utf-16"),
        f"[{request('a')}]".encode(),
        json.dumps(json.loads(request("a")), indent=1).encode(),
    ],
    ids=["empty", "UTF-16", "list", "indented"],
)
def test_a_file_of_another_kind_is_one_message(data):
    INPUT.write_bytes(data)
    assert "holds no request" in run("none.pkg").stderr and not OUTPUT.exists()


def test_an_input_that_was_saved_again_or_has_grown_is_the_same_batch(tiny_package):
    lines = [*numbered(2), request("1")]
    run(tiny_package, lines)
    INPUT.write_text("\ufeff" + " \r\n\r\n".join([*lines, request("2")]), "utf-8")
    assert "4 of 4 done (3 in earlier runs)" in run(tiny_package).stderr
    assert done() == ["0", "1", "1", "2"]


@pytest.mark.parametrize("cut", [1, 2, 200, -3, 0], ids=str)
def test_a_torn_last_line_is_done_again(cut, tiny_package):
    run(tiny_package, numbered(3))
    *whole, last = OUTPUT.read_text().splitlines(keepends=True)
    OUTPUT.write_text("".join(whole) + last[:-cut])
    assert run(tiny_package).exit_code == 0
    assert done() == ["0", "1", "2"] and OUTPUT.read_text().startswith("".join(whole))


def test_a_file_that_is_not_this_batchs_is_left_as_it_is(tiny_package, package):
    run(tiny_package, numbered(2))
    own = OUTPUT.read_text()
    for text, model, lines in [
        ("notes, with no end of line", tiny_package, None),
        ('{"id": "batch_req_6f1", "custom_id": "0"}\n', tiny_package, None),
        (INPUT.read_text(), tiny_package, None),
        (own + own, tiny_package, None),
        (own + own[:30], package("qwen3_vl"), None),
        (own, tiny_package, [request("0", prompt="another"), request("1")]),
    ]:
        OUTPUT.write_text(text)
        result = run(model, lines)
        assert result.exit_code == 1 and "of out.jsonl is not" in result.stderr
        assert OUTPUT.read_text() == text


def test_two_runs_do_not_share_a_file(tiny_package):
    with OUTPUT.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "another batch is writing" in run(tiny_package, numbered(1)).stderr


def test_a_dead_engine_fails_no_input_so_that_the_next_run_does_them(tiny_package, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", lambda self: 1 / 0)
        result = run(tiny_package, numbered(3))
    assert result.exit_code == 1 and "the engine stopped" in result.stderr and not results()
    assert run(tiny_package).exit_code == 0 and done() == ["0", "1", "2"]


def test_an_input_that_changes_under_the_batch_is_not_passed_over(tiny_package, monkeypatch):
    opening = runner.open_frontend

    def open_after_an_edit(*arguments):
        INPUT.write_text(request("0") + "\n" + request("edited"), "utf-8")
        return opening(*arguments)

    monkeypatch.setattr(runner, "open_frontend", open_after_an_edit)
    result = run(tiny_package, numbered(2))
    assert result.exit_code == 1 and "1 of the inputs changed" in result.stderr


@pytest.mark.parametrize(("open_bytes", "most"), [(1 << 20, 4 + 16), (1, 1)])
def test_it_reads_only_a_little_ahead_and_a_slow_request_holds_up_no_other(
    open_bytes, most, tiny_package, monkeypatch
):
    begun, open_counts, result, write = [], [], RequestFile.result, Results.write

    def counting(*arguments):
        open_counts.append(len(begun) - len(open_counts))
        write(*arguments)

    monkeypatch.setattr(runner, "_OPEN_BYTES", open_bytes)
    monkeypatch.setattr(RequestFile, "result", lambda *given: begun.append(1) or result(*given))
    monkeypatch.setattr(Results, "write", counting)
    slow = request("slow", prompt="a", max_tokens=400, ignore_eos=True)
    run(tiny_package, [slow, *numbered(40)], "--max-num-seqs", "4")
    assert max(open_counts) == most and len(results()) == 41
    assert (results()[0]["custom_id"] == "slow") == (most == 1)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_input(tiny_package):
    def peak(count):
        OUTPUT.unlink(missing_ok=True)
        lines = (request(str(number), "/tokenize", prompt="a") for number in range(count))
        INPUT.write_text("\n".join(lines))
        tracemalloc.start()
        try:
            assert run(tiny_package).exit_code == run(tiny_package).exit_code == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # for the imports
    assert peak(8000) < peak(500) + (1 << 19)
