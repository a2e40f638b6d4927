"""Compiles StableHLO with libtpu, which needs no TPU for that.

It runs in a process of its own: libtpu reads its settings from the environment as it loads, and
the builder's process may later need it with other settings, to run on a real TPU.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from aotpack.builder.errors import BuildError
from aotpack.targets.tpu.build.fit import ADVICE
from aotpack.targets.tpu.build.topology import Topology

ENVIRONMENT = {
    # Without these, libtpu asks a cloud metadata server. They do not affect what it compiles.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "JAX_PLATFORMS": "cpu",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    # It opens no chip, so it need not wait for a server or another build that has libtpu loaded.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
_WORKER = "aotpack.targets.tpu.build.libtpu_worker"
_MESSAGE_CHARACTERS = 1200


class Compiled(NamedTuple):
    executable: bytes
    libtpu: str  # its version
    code_bytes: int  # on each chip
    working_bytes: int  # temporaries and outputs


def compile_modules(
    modules: Sequence[tuple[str, bytes]], topology: Topology, shards: int
) -> Iterator[Compiled]:
    """Takes each module's name and bytecode."""
    with tempfile.TemporaryDirectory(prefix="aotpack-") as name:
        folder = Path(name)
        paths = [folder / f"{number}.mlirbc" for number in range(len(modules))]
        for path, (_, bytecode) in zip(paths, modules, strict=True):
            path.write_bytes(bytecode)
        command = [sys.executable, "-P", "-m", _WORKER, topology.name, str(shards)]
        command += map(str, paths)
        environment = os.environ | ENVIRONMENT | {"TPU_LOG_DIR": name}
        with (
            (folder / "stderr").open("wb") as log,
            subprocess.Popen(
                command, env=environment, stdout=subprocess.PIPE, stderr=log
            ) as worker,
        ):
            assert worker.stdout
            try:
                for path, (member, _) in zip(paths, modules, strict=True):
                    report = json.loads(worker.stdout.readline() or "null")
                    if report is None:
                        status, tail = worker.wait(), Path(log.name).read_text(errors="replace")
                        report = {"error": f"status {status}. {tail[-_MESSAGE_CHARACTERS:]}"}
                    if "error" in report:
                        raise _refusal(member, topology, report["error"])
                    yield Compiled(path.with_suffix(".pjrt").read_bytes(), **report)
            finally:
                worker.kill()


def _refusal(member: str, topology: Topology, message: str) -> BuildError:
    message = " ".join(message[: 2 * _MESSAGE_CHARACTERS].split())
    if "RESOURCE_EXHAUSTED" in message and "hbm" in message.lower():
        figures = message.partition(" Total hbm usage")[0]
        return BuildError(f"{member} does not fit {topology.name}: {figures} {ADVICE}")
    return BuildError(f"libtpu cannot compile {member} for {topology.name}: {message}")
