"""The process that libtpu.py starts: TOPOLOGY SHARDS MODULE

It writes the module's executable beside it, and prints a line of JSON about it.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from aotpack.targets.tpu.run import modules
from aotpack.targets.tpu.run.index import Cost


def main(topology: str, shards: str, module: str) -> None:
    one_host = (*map(int, topology.partition(":")[2].split("x")), 1)
    described: Any = topologies.get_topology_desc(topology, "tpu", chips_per_host_bounds=one_host)
    print(json.dumps(compile_file(Path(module), described.devices[: int(shards)])), flush=True)


def compile_file(module: Path, chips: Sequence[Any]) -> dict[str, Any]:
    client = chips[0].client
    try:
        executable = client.compile(modules.parse(module.read_bytes()), *modules.placement(chips))
    except jax.errors.JaxRuntimeError as error:
        return {"error": str(error)}
    module.with_suffix(".pjrt").write_bytes(executable.serialize())
    memory = executable.get_compiled_memory_stats()
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "libtpu": client.platform_version,
        "code_bytes": memory.generated_code_size_in_bytes,
        "working_bytes": memory.temp_size_in_bytes + outputs,
        "cost": _cost(executable),
    }


def _cost(executable: Any) -> Cost | None:
    """PJRT promises neither the analysis nor its keys."""
    try:
        analysis = executable.cost_analysis()
        return Cost(flops=int(analysis["flops"]), bytes=int(analysis["bytes accessed"]))
    except (jax.errors.JaxRuntimeError, KeyError):
        return None


if __name__ == "__main__":
    main(*sys.argv[1:])
