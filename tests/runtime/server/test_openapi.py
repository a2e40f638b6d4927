"""Schemathesis, driven by the server's own OpenAPI document."""

import subprocess
import sys

import pytest

from support import puppet
from support.server import serving

POOLING = "embeddings|classify|score|rerank"


def fuzz(server, folder, examples, paths, pooling=False):
    phases = "examples,fuzzing" if examples == 10 else "examples,coverage,fuzzing"
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis as s; s()"]
    command += ["run", f"{server.url}/openapi.json", "--checks", "not_a_server_error"]
    command += ["--max-examples", str(examples), "--phases", phases, "--seed", "1"]
    command += ["--suppress-health-check", "all", "--request-timeout", "120"]
    command += ["--include-path-regex" if pooling else "--exclude-path-regex", POOLING]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
    print(ended.stdout)
    assert ended.returncode == 0, ended.stderr
    assert "ERROR" not in server.log  # as from a stream that had begun with 200
    for path in paths:
        assert f'{path} HTTP/1.1" 200' in server.log


@pytest.mark.parametrize("examples", [10, pytest.param(100, marks=pytest.mark.slow)])
def test_schemathesis_finds_no_server_error(tiny_package, tmp_path, examples):
    flags = ("--threads", 1, "--max-model-len", 128)
    paths = ("/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize")
    with serving(tiny_package, *flags, command=puppet.command("json")) as server:
        fuzz(server, tmp_path, examples, paths)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "path"), [("bert_embedder", "/v1/embeddings"), ("bert_reranker", "/classify")]
)
def test_schemathesis_finds_none_in_the_pooling_routes(name, path, package, tmp_path):
    with serving(package(name), "--threads", 1) as server:
        fuzz(server, tmp_path, 30, (path, "/score", "/v1/rerank"), pooling=True)
