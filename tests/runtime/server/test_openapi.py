"""Schemathesis, driven by the server's own OpenAPI document."""

import subprocess
import sys

import pytest

from support import puppet
from support.server import serving


@pytest.mark.parametrize("examples", [10, pytest.param(100, marks=pytest.mark.slow)])
def test_schemathesis_finds_no_server_error(tiny_package, tmp_path, examples):
    flags = ("--threads", 1, "--max-model-len", 128)
    phases = "examples,fuzzing" if examples == 10 else "examples,coverage,fuzzing"
    with serving(tiny_package, *flags, command=puppet.command("json")) as server:
        command = [sys.executable, "-c", "from schemathesis.cli import schemathesis as s; s()"]
        command += ["run", f"{server.url}/openapi.json", "--checks", "not_a_server_error"]
        command += ["--max-examples", str(examples), "--phases", phases, "--seed", "1"]
        command += ["--suppress-health-check", "all"]
        ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        print(ended.stdout)
        assert ended.returncode == 0, ended.stderr
        assert "ERROR" not in server.log  # as from a stream that had begun with 200
        for path in ("/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize"):
            assert f'{path} HTTP/1.1" 200' in server.log
