"""Runs a scenario in a process of its own, since the GPU wheel of onnxruntime is not the tests'."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

from .libraries import SITE, SOURCES


def run_scenario(libraries, name, *arguments, sm, memory=16 << 30):
    """What that function of `scenarios` returns, with an object in the place of each dict."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(SITE), *sys.path]),
        "LD_LIBRARY_PATH": str(libraries),
        "ORT_DISABLE_TELEMETRY": "1",
        "CUDA_MOCK_SM": str(sm),
        "CUDA_MOCK_MEMORY": str(memory),
    }
    command = [sys.executable, "-X", "faulthandler", SOURCES / "scenarios.py", name]
    command.append(json.dumps(arguments, default=str))
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    sys.stderr.write(done.stderr)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"{name} ended with status {done.returncode}: {last_line}")
    return json.loads(done.stdout, object_hook=lambda fields: SimpleNamespace(**fields))
