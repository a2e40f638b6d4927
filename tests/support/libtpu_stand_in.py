"""The process that compiles a tpu module, with PJRT's CPU client in the place of libtpu.

That client refuses every Pallas kernel.
"""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

from jax.experimental import topologies

from aotpack.targets.tpu.build import libtpu_worker
from aotpack.targets.tpu.run import modules
from aotpack.targets.tpu.run.pjrt import cpu_devices


def compile_on_the_cpu(patch):
    patch.setattr("aotpack.targets.tpu.build.libtpu._WORKER", __name__)
    patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)


def main(topology, shards, module):
    devices = cpu_devices(int(shards))
    cpu, placement = devices[0].client, modules.placement(devices)
    # It compiles only what it also loads.
    client = SimpleNamespace(compile=cpu.compile_and_load, platform_version=cpu.platform_version)
    described = SimpleNamespace(devices=[SimpleNamespace(client=client)])
    topologies.get_topology_desc = lambda *_, **__: described
    modules.placement = lambda _: placement
    libtpu_worker.main(topology, shards, module)


if __name__ == "__main__":
    main(*sys.argv[1:])
