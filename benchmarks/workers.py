"""Starts engines in processes of their own, and lets one run at a time."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

HERE = Path(__file__).parent
CACHE = Path.home() / ".cache" / "aotpack-benchmarks"
PEERS_PYTHON = HERE.parent / ".venv-peers" / "bin" / "python"
QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}


class Worker:
    """Stopped between its turns, so that no thread of its spins through another's."""

    def __init__(self, name: str, script: str, *arguments: object) -> None:
        self.name = name
        python = sys.executable if name.startswith(("aotpack", "transformers")) else PEERS_PYTHON
        with (CACHE / "engines.log").open("a") as log:
            self._process = subprocess.Popen(
                [python, HERE / script, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | QUIET,
            )
        self._answer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.communicate()

    def ask(self, question: str) -> Any:
        self._process.send_signal(signal.SIGCONT)
        print(question, file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"{self.name} failed; see {CACHE / 'engines.log'}")
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(line)


def checkpoint_folder(model: str) -> Path:
    from aotpack.builder.source.files import CheckpointFiles

    return CheckpointFiles(model).weight_files()[0].parent


def model_cache(model: str) -> Path:
    folder = CACHE / model.strip("/").replace("/", "--")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
