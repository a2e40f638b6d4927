"""Compiles StableHLO with libtpu, which needs no TPU for that.

It runs in a process of its own: libtpu reads its settings from the environment as it loads, and
the builder's process may later need it with other settings, to run on a real TPU.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from aotpack.builder.errors import BuildError
from aotpack.targets.tpu.build.fit import ADVICE
from aotpack.targets.tpu.build.topology import Topology
from aotpack.targets.tpu.run.index import Cost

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
    cost: Cost | None


class RefusedError(BuildError):
    """libtpu cannot compile a module, for another reason than the chips' memory."""


def compile_module(name: str, bytecode: bytes, topology: Topology, shards: int) -> Compiled:
    with tempfile.TemporaryDirectory(prefix="aotpack-") as folder:
        path = Path(folder, "module.mlirbc")
        path.write_bytes(bytecode)
        command = [sys.executable, "-P", "-m", _WORKER, topology.name, str(shards), str(path)]
        environment = os.environ | ENVIRONMENT | {"TPU_LOG_DIR": folder}
        worker = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace"
        )
        if not worker.stdout:
            message = f"status {worker.returncode}. {worker.stderr[-_MESSAGE_CHARACTERS:]}"
            refusal = _refusal(name, topology, message)
            # A crash may be the module's fault. A kill for lack of memory is not.
            has_crashed = -worker.returncode in (signal.SIGABRT, signal.SIGSEGV)
            raise refusal if has_crashed else BuildError(str(refusal))
        report = json.loads(worker.stdout.partition("\n")[0])
        if "error" in report:
            raise _refusal(name, topology, report["error"])
        return Compiled(path.with_suffix(".pjrt").read_bytes(), **report)


def _refusal(name: str, topology: Topology, message: str) -> BuildError:
    message = " ".join(message[: 2 * _MESSAGE_CHARACTERS].split())
    is_kernels_memory = re.search("memory space [sv]mem", message)
    if "RESOURCE_EXHAUSTED" in message and "hbm" in message.lower() and not is_kernels_memory:
        figures = message.partition(" Total hbm usage")[0]
        return BuildError(f"{name} does not fit {topology.name}: {figures} {ADVICE}")
    return RefusedError(f"libtpu cannot compile {name} for {topology.name}: {message}")
