"""Hub ids, against a hub of our own on loopback."""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest

from support.loopback import serving_http

COMMIT = "c0ffee" * 6 + "0000"
PROGRAM = """
import sys
from aotpack.builder import BuildError
from aotpack.builder.source.files import CheckpointFiles
import huggingface_hub

def fetch(model, revision=None):
    try:
        files = CheckpointFiles(model, revision)
        print(files.revision, *sorted(file.name for file in files.folder.iterdir()))
    except BuildError as error:
        print(error)

for model in ("us/gated", "us/absent", "us/broken", "not/a/folder", "us/open"):
    fetch(model)
fetch("us/open", "v9")
huggingface_hub.constants.HF_HUB_OFFLINE = True
fetch("us/open")
fetch("us/other")
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        status, code, body = 200, None, b"{}"
        if "gated" in self.path:
            status, code = 401, "GatedRepo"
        elif "absent" in self.path:
            status, code = 404, "RepoNotFound"
        elif "v9" in self.path:
            status, code = 404, "RevisionNotFound"
        elif "broken" in self.path:
            status = 400
        elif self.path.startswith("/api/"):
            names = ("config.json", "model.safetensors", "theirs.py", "onnx/config.json")
            siblings = [{"rfilename": name} for name in names]
            body = json.dumps({"id": "us/open", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "ETag": '"1"'}
        for name, value in (headers | {"Content-Length": len(body)}).items():
            if value:
                self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """From another process, since the hub's client reads its settings once."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    with serving_http(Hub) as url:
        environment |= {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path_factory.mktemp("hub"))}
        command = [sys.executable, "-c", PROGRAM]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.mark.parametrize(
    ("line", "expected"),
    list(
        enumerate(
            [
                "us/gated is gated",
                "the hub has no such model",
                "cannot fetch us/broken from the hub",
                "neither a folder nor a hub id",
                f"{COMMIT} config.json",
                "no revision 'v9'",
                f"{COMMIT} config.json",
                "cannot fetch us/other from the hub",
            ]
        )
    ),
)
def test_each_outcome_has_its_own_message(line, expected, answers):
    assert expected in answers[line]


def test_neither_weights_nor_code_are_fetched_with_the_settings(answers):
    assert answers[4].split()[1:] == ["config.json"]
