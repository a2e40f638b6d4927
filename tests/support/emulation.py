"""Runs a cpu package's native code under qemu, behind the executor's own interface."""

import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import pytest

from aotpack.targets.cpu.build.toolchain import NATIVE
from aotpack.targets.cpu.run.executor import WEIGHTS

HOST_SOURCE = Path(__file__).parents[1] / "targets" / "cpu" / "remote_host.c"
# Each platform's C compiler, and its emulator's command.
TOOLS = {
    "linux-aarch64": ("aarch64-linux-gnu-gcc", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]),
    "linux-x86_64": ("x86_64-linux-gnu-gcc", ["qemu-x86_64"]),
}
INPUT, OUTPUT, CACHE, STATE = range(4)


@contextmanager
def emulating(platform, cpu):
    """While it lasts, packages open on that CPU, with the best variant that it says it can run."""
    compiler, emulator = TOOLS[platform]
    if missing := [tool for tool in (compiler, emulator[0]) if not shutil.which(tool)]:
        pytest.skip(f"needs {missing[0]}")
    with TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([compiler, f"-I{NATIVE}", HOST_SOURCE, "-o", folder / "host"], check=True)
        command = [*emulator, "-cpu", cpu, folder / "host"]

        def open_executor(package, options):
            return RemoteExecutor(package, options, platform, command, folder)

        with mock.patch("aotpack.runtime.targets.executor_class", lambda _: open_executor):
            yield


class RemoteExecutor:
    max_blocks = None

    def __init__(self, package, options, platform, command, folder):
        settings = package.manifest["target_settings"]
        self.block_size, self.block_bytes = settings["block_size"], settings["block_bytes"]
        self.state_bytes = settings["state_bytes"]
        self._programs, self._order = package.manifest["programs"], settings["programs"]
        self._kept = {"cache": [CACHE, 0, self.block_bytes], "state": [STATE, 0, self.state_bytes]}
        libraries = [each for each in settings["libraries"] if each["platform"] == platform]
        (folder / "weights").write_bytes(package.view(WEIGHTS))
        for library in libraries:
            (folder / library["variant"]).write_bytes(package.view(library["member"]))

        def arguments(library):
            return [*command, folder / library["variant"], folder / "weights", str(options.threads)]

        def can_run(library):
            asking = [*arguments(libraries[-1]), *library["features"]]
            return not subprocess.run(asking, input=b"", capture_output=True).returncode

        chosen = next(filter(can_run, libraries))
        self.device = chosen["variant"]
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        self._host = subprocess.Popen(arguments(chosen), **pipes)

    def allocate_cache(self, blocks):
        self._kept["cache"][1] = blocks

    def allocate_state(self, slots):
        self._kept["state"][1] = slots

    def run(self, program, inputs):
        specs, message, sizes = self._programs[program], [], {}
        for spec in specs["inputs"]:
            if spec["dtype"] in self._kept:
                message.append(np.int64(self._kept[spec["dtype"]]))
                continue
            array = np.ascontiguousarray(inputs[spec["name"]], spec["dtype"])
            sizes[spec["rows"]] = len(array) // spec["multiple"]
            message += [np.int64([INPUT, *array.shape]), array]
        outputs = [
            np.empty((sizes[spec["rows"]] * spec["multiple"], spec["width"]), spec["dtype"])
            for spec in specs["outputs"]
        ]
        count = len(specs["inputs"]) + len(outputs)
        message.insert(0, np.int64([self._order.index(program), max(sizes.values()), count]))
        message += [np.int64([OUTPUT, *output.shape]) for output in outputs]
        self._host.stdin.write(b"".join(part.tobytes() for part in message))
        self._host.stdin.flush()
        for output in outputs:
            assert self._host.stdout.readinto(output.reshape(-1)) == output.nbytes, "the host died"
        return outputs

    def close(self):
        self._host.communicate()
