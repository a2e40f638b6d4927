"""Starts engines in processes of their own, and lets one run at a time."""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import releases

HERE = Path(__file__).parent
CACHE = Path.home() / ".cache" / "aotpack-benchmarks"
PEERS_PYTHON = HERE.parent / ".venv-peers" / "bin" / "python"
QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
}


class Worker:
    """Stopped between its turns, so that no thread of its spins through another's."""

    def __init__(
        self, name: str, script: str, *arguments: object, python: Path | None = None
    ) -> None:
        self.name = name
        is_ours = name.startswith(("aotpack", "transformers"))
        python = python or (Path(sys.executable) if is_ours else PEERS_PYTHON)
        environment = os.environ | QUIET
        if commit := releases.revision_of(name):
            environment["PYTHONPATH"] = str(releases.export(commit, CACHE))
        with (CACHE / "engines.log").open("a") as log:
            self._process = subprocess.Popen(
                [python, HERE / script, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=environment,
            )
        self._answer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.communicate()

    def ask(self, question: str, patience: float | None = None) -> Any:
        """None, now and from now on, if the answer takes longer than `patience` seconds."""
        if self._process.returncode is not None:
            return None
        self._process.send_signal(signal.SIGCONT)
        print(question, file=self._process.stdin, flush=True)
        if select.select([self._process.stdout], [], [], patience)[0]:
            return self._answer()
        self._process.kill()
        self._process.wait()
        return None

    def _answer(self) -> Any:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"{self.name} failed; see {CACHE / 'engines.log'}")
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(line)


def ask_in_turn(
    script: str,
    model: str,
    engines: Sequence[str],
    questions: Sequence[str],
    patience: float | None = None,
) -> list[list[Any]]:
    """For each question, each engine's answer."""
    folder, source = model_cache(model), checkpoint_folder(model)
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(x, script, source, x, folder)) for x in engines]
        return [[worker.ask(question, patience) for worker in workers] for question in questions]


def answer_questions(load: Callable[..., Callable[[str], Any]]) -> None:
    """A worker's own side: `load` takes its arguments, and gives what answers each line."""
    # Libraries print as they please, so the answers get the real standard output to themselves.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    answer = load(*sys.argv[1:])
    print("{}", file=answers)
    for line in sys.stdin:
        print(json.dumps(answer(line.strip())), file=answers)


def engine_of(name: str, folder: str) -> tuple[str, str, Path]:
    """In a worker: the kind of engine, its format, and where its converted model is kept."""
    kind, form = name.split(":")
    if commit := releases.revision_of(name):
        releases.require_imported(commit)
    return kind.partition("@")[0], form, Path(folder, f"{kind.replace('.', '')}-{form}")


def checkpoint_folder(model: str) -> Path:
    from aotpack.builder.source.files import CheckpointFiles

    return CheckpointFiles(model).weight_files()[0].parent


def model_cache(model: str) -> Path:
    folder = CACHE / model.strip("/").replace("/", "--")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
