"""Runs saved inputs with every buffer on the heap, where AddressSanitizer guards its ends."""

import ctypes
import sys
from pathlib import Path

import numpy as np

from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.targets.cpu.run import executor as cpu
from aotpack.targets.cpu.run.libraries import missing_features


def on_heap(size, promised=None):
    address = ctypes.c_void_p()
    ctypes.CDLL(None).posix_memalign(ctypes.byref(address), 64, ctypes.c_size_t(size))
    return np.ctypeslib.as_array((ctypes.c_uint8 * (promised or size)).from_address(address.value))


def main(folder, *flags):
    package = Package.open(folder / "cases.pkg")
    view, weights = package.view, on_heap(len(package.view(cpu.WEIGHTS)))
    weights[:] = view(cpu.WEIGHTS)
    package.view = lambda member: weights.data if member == cpu.WEIGHTS else view(member)
    cpu.allocate = on_heap
    # A workspace that is too short shows that the sanitizer is awake.
    short = "--short-workspace" in flags
    cpu.CpuExecutor._workspace_of = lambda _, program, size: on_heap(64 if short else size, size)
    for variant, missing in missing_features(package).items():
        if not missing:
            executor = cpu.CpuExecutor(
                package, EngineOptions(device=variant, threads=3).for_executor()
            )
            executor.allocate_cache(256)
            executor.allocate_state(4)
            for file in sorted(folder.glob("*.npz")):
                executor.run(file.name.partition(".")[0], dict(np.load(file)))
            executor.close()
            print(variant)


main(Path(sys.argv[1]), *sys.argv[2:])
