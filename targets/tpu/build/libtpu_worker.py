"""The process that libtpu.py starts: TOPOLOGY SHARDS MODULE...

It writes each module's executable beside it, and prints a line of JSON about it.
"""

import json
import sys
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from aotpack.targets.tpu.run import modules


def main(topology: str, shards: str, *paths: str) -> None:
    one_host = (*map(int, topology.partition(":")[2].split("x")), 1)
    described: Any = topologies.get_topology_desc(topology, "tpu", chips_per_host_bounds=one_host)
    chips = described.devices
    client = chips[0].client
    for path in map(Path, paths):
        try:
            placement = modules.placement(chips[: int(shards)])
            executable = client.compile(modules.parse(path.read_bytes()), *placement)
        except jax.errors.JaxRuntimeError as error:
            print(json.dumps({"error": str(error)}), flush=True)
            return
        path.with_suffix(".pjrt").write_bytes(executable.serialize())
        memory = executable.get_compiled_memory_stats()
        outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        report = {
            "libtpu": client.platform_version,
            "code_bytes": memory.generated_code_size_in_bytes,
            "working_bytes": memory.temp_size_in_bytes + outputs,
        }
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
