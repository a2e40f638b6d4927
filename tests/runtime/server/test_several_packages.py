"""Several packages on one port, and swapping one while it serves."""

import json
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.package import Package
from support.server import COMMAND, serving, wait_until

PROMPT = {"prompt": [5, 6, 7], "temperature": 0, "max_tokens": 8, "return_token_ids": True}
RERANK = {"query": "the cat", "documents": ["a dog"]}
has_sighup = pytest.mark.skipif(sys.platform != "linux", reason="needs SIGHUP and /proc")


@pytest.fixture(scope="module")
def several(tiny_package, package):
    others = package("bert_embedder"), package("bert_reranker")
    names = "--served-model-name", "chat", "embed", "rerank"
    with serving(tiny_package, *others, *names, "--threads", 1, "--max-model-len", "4k") as server:
        yield server


def test_a_request_goes_by_its_model_or_else_by_its_task(several):
    def served_by(path, **body):
        return several.http.post(path, json=body).raise_for_status().json()["model"]

    assert [model.id for model in several.client.models.list()] == ["chat", "embed", "rerank"]
    assert served_by("/v1/completions", **PROMPT) == "chat"
    assert served_by("/v1/embeddings", input="a") == "embed"
    assert served_by("/v1/rerank", **RERANK) == "rerank"
    assert served_by("/v1/rerank", **RERANK, model="embed") == "embed"
    assert served_by("/pooling", input="a", task="classify") == "rerank"
    assert "one of embed, rerank" in several.http.post("/pooling", json={"input": "a"}).text
    assert several.http.get("/package?model=embed").json()["tasks"] == ["embed", "score"]
    counts = [
        several.metric("vllm:request_success_total", model_name=name)
        for name in ("chat", "embed", "rerank")
    ]
    assert counts == [1, 3, 2]
    kinds = re.findall(r"^# TYPE (\S+)", several.http.get("/metrics").text, re.MULTILINE)
    assert len(kinds) == len(set(kinds))


def test_a_request_that_suits_no_package_is_told_so(several):
    wrong = several.http.post("/v1/embeddings", json={"input": "a", "model": "chat"})
    assert wrong.status_code == 400 and "cannot embed" in wrong.text
    unknown = several.http.post("/v1/embeddings", json={"input": "a", "model": "other"})
    assert unknown.status_code == 404 and "chat, embed, rerank" in unknown.text


@pytest.mark.slow
def test_two_packages_of_one_task_need_names_and_a_choice(tiny_package):
    command = [*COMMAND, "run", tiny_package, tiny_package, "--port=0"]
    for flags, words in (([], "2 packages are named"), (["--served-model-name=a"], "one name for")):
        ended = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=60)
        assert ended.returncode == 1 and words in ended.stderr
    with serving(tiny_package, tiny_package, "--served-model-name", "a", "b") as server:
        reply = server.http.post("/v1/completions", json=PROMPT)
        assert reply.status_code == 400 and "one of a, b" in reply.text
        assert "can embed" in server.http.post("/v1/embeddings", json={"input": "a"}).text


def answer_of(path, count=8):
    with LLM(path, threads=1) as llm:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        return llm.generate([5, 6, 7], params)[0].token_ids


def reload(server, words):
    before = server.log.count(words)
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: server.log.count(words) > before)


def tokens(server):
    reply = server.http.post("/v1/completions", json=PROMPT | {"ignore_eos": True})
    return reply.raise_for_status().json()["choices"][0]["token_ids"]


@has_sighup
def test_sighup_swaps_a_changed_file_and_loses_no_request(tiny_package, package, tmp_path):
    path, other = shutil.copy(tiny_package, tmp_path / "a.pkg"), package("qwen2", "int8")
    old, new, stop = answer_of(tiny_package), answer_of(other), threading.Event()
    assert old != new

    def keep_asking():
        answers = []
        while not stop.is_set():
            answers.append(tokens(server))
        return answers

    with serving(path, "--threads", 1) as server, ThreadPoolExecutor(3) as pool:
        reload(server, "has not changed")
        for bad, words in ((__file__, "not an aotpack"), (package("bert_embedder"), "tasks of")):
            shutil.copy(bad, path)
            reload(server, words)
            assert tokens(server) == old
        askers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            shutil.copy(other, path)
            reload(server, "Reloaded")
            assert tokens(server) == new
        finally:
            stop.set()
        for answers in (asker.result() for asker in askers):
            assert answers == [old] * answers.count(old) + [new] * answers.count(new)
        assert server.http.get("/package").json()["sha256"] == Package.open(other).sha256
        assert "Traceback" not in server.log


@has_sighup
@pytest.mark.slow
def test_a_replaced_package_ends_its_answers_and_is_then_freed(
    smollm_package, tiny_package, tmp_path
):
    def resident_bytes():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) << 10

    path, count = shutil.copy(smollm_package, tmp_path / "a.pkg"), 400
    body = PROMPT | {"max_tokens": count, "ignore_eos": True, "stream": True}
    with serving(path, "--threads", 1) as server:
        with server.http.stream("POST", "/v1/completions", json=body) as stream:
            shutil.copy(tiny_package, path)
            reload(server, "Reloaded")
            assert tokens(server) == answer_of(tiny_package)
            with_both = resident_bytes()
            events = [json.loads(x[6:]) for x in stream.iter_lines() if x.startswith("data: {")]
        streamed = [token for event in events for token in event["choices"][0]["token_ids"]]
        assert streamed == answer_of(smollm_package, count)
        wait_until(lambda: resident_bytes() < with_both - 0.9 * smollm_package.stat().st_size, 20)
