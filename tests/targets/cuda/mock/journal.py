"""What the mock GPU has done, from inside the process that uses it."""

import ctypes
import functools
import re
from collections import defaultdict

# Before ONNX Runtime is imported, or it would take the real one that comes with the headers.
runtime = ctypes.CDLL("libcudart.so.13")
driver = ctypes.CDLL("libcuda.so.1")
driver.take_journal.restype = ctypes.c_char_p
for _gauge in (driver.used_memory, driver.peak_memory, driver.pinned_memory):
    _gauge.restype = ctypes.c_size_t


def take_activity():
    """Since the last call. `launches` are the kernels that ran outside any graph."""
    details = defaultdict(list)
    for line in driver.take_journal().decode().splitlines():
        kind, _, detail = line.partition(" ")
        details[kind].append(detail)
    return {
        "kernels": sorted({_plain_name(x) for x in details["launched"] + details["replayed"]}),
        "launches": len(details["launched"]),
        "captures": len(details["capture"]),
        "replays": len(details["replay"]),
        "waits": len(details["wait"]),
        "reads": len(details["read"]),  # copies from the device to the host
        "faults": sorted(set(details["fault"])),
        "memory": driver.used_memory(),
        "peak_memory": driver.peak_memory(),
        "pinned_memory": driver.pinned_memory(),
    }


@functools.cache
def _plain_name(symbol):
    """A C++ function's own name, which follows those of its namespaces, each after its length."""
    name, rest = symbol, re.sub(r"^_ZN?", "", symbol)
    while length := re.match(r"L?(\d+)", rest):
        end = length.end() + int(length[1])
        name, rest = rest[length.end() : end], rest[end:]
    return name
