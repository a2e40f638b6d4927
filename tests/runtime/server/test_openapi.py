"""The server's OpenAPI document, and Schemathesis driven by it."""

import subprocess
import sys

import pytest

from aotpack.runtime import RequestError, SamplingParams
from support import puppet
from support.server import serving

POOLING = "embeddings|classify|pooling|score|rerank"
TRANSLATED = "responses|messages"


def fuzz(server, folder, examples, paths, only=None):
    """Without `only`, it takes the routes that are in neither group."""
    phases = "examples,fuzzing" if examples == 10 else "examples,coverage,fuzzing"
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis as s; s()"]
    command += ["run", f"{server.url}/openapi.json", "--checks", "not_a_server_error"]
    command += ["--max-examples", str(examples), "--phases", phases, "--seed", "1"]
    command += ["--suppress-health-check", "all", "--request-timeout", "120"]
    command += ["--include-path-regex" if only else "--exclude-path-regex"]
    command += [only or f"{POOLING}|{TRANSLATED}"]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
    print(ended.stdout)
    assert ended.returncode == 0, ended.stderr
    assert "ERROR" not in server.log  # as from a stream that had begun with 200
    for path in paths:
        assert f'{path} HTTP/1.1" 200' in server.log


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("top_p", 0.0, 1.0), ("presence_penalty", -2.0, 2.0), ("top_k", -1, None)],
)
def test_the_document_the_server_and_python_agree_on_a_range(server, name, low, high):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    for body in ("ChatRequest", "CompletionRequest"):
        field = schemas[body]["properties"][name]
        number = field.get("anyOf", [field])[0]
        assert (number["minimum"], number.get("maximum")) == (low, high)
    for outside in [low - 1] if high is None else [low - 1, high + 1]:
        with pytest.raises(RequestError) as raised:
            SamplingParams(**{name: outside})
        reply = server.http.post("/v1/completions", json={"prompt": "a", name: outside})
        error = reply.json()["error"]
        assert (reply.status_code, error["message"]) == (400, str(raised.value))
        assert error["param"] == raised.value.field == name


@pytest.mark.parametrize("examples", [10, pytest.param(100, marks=pytest.mark.slow)])
def test_schemathesis_finds_no_server_error(tiny_package, tmp_path, examples):
    flags = ("--threads", 1, "--max-model-len", 128)
    paths = ("/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize")
    with serving(tiny_package, *flags, command=puppet.command("json")) as server:
        fuzz(server, tmp_path, examples, paths)


@pytest.mark.slow
def test_schemathesis_finds_none_in_the_translated_routes(tiny_package, tmp_path):
    flags = ("--threads", 1, "--max-model-len", 128)
    paths = ("/v1/responses", "/v1/messages", "/v1/messages/count_tokens")
    with serving(tiny_package, *flags, command=puppet.command("json")) as server:
        fuzz(server, tmp_path, 100, paths, only=TRANSLATED)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "path"), [("bert_embedder", "/v1/embeddings"), ("bert_reranker", "/classify")]
)
def test_schemathesis_finds_none_in_the_pooling_routes(name, path, package, tmp_path):
    with serving(package(name), "--threads", 1) as server:
        fuzz(server, tmp_path, 30, (path, "/pooling", "/score", "/v1/rerank"), only=POOLING)
