"""How much of this machine the process may use."""

import ctypes
import math
import mmap
import os
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/")
_ASSUMED_MEMORY = 8 << 30  # where the system does not say
_M_ARENA_MAX = -8


def usable_threads(root: Path = _ROOT) -> int:
    """The cores in the affinity mask, or fewer under a cgroup's CPU quota."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    for group in _cgroups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limit or 1 for limit in limits)


def usable_memory(root: Path = _ROOT) -> int:
    """Bytes of physical memory, or fewer under a cgroup's limit."""
    limits = [_physical_memory()]
    for group in _cgroups(root, "memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def peak_memory() -> int:
    """The most bytes that the process has had resident."""
    if sys.platform == "win32":
        layout = struct.Struct("II8N")  # PROCESS_MEMORY_COUNTERS
        counters, process = ctypes.create_string_buffer(layout.size), ctypes.c_void_p(-1)
        ctypes.windll.kernel32.K32GetProcessMemoryInfo(process, counters, layout.size)
        return layout.unpack(counters)[2]
    # On Linux, ru_maxrss starts from that of the parent process.
    if found := re.search(r"VmHWM:\s*(\d+) kB", _read(_ROOT / "proc/self/status")):
        return int(found[1]) * 1024
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def anonymous_memory(size: int) -> mmap.mmap:
    """Zeros that no other process shares, which take up memory only once they are touched."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def return_freed_memory() -> None:
    """glibc keeps freed memory in its heaps until it is trimmed. Others lack this call."""
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def share_one_heap() -> None:
    """glibc gives threads heaps of their own, and each keeps tens of megabytes that were freed.

    This is for the whole process, so only a command may call it.
    """
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _physical_memory() -> int:
    if sys.platform == "win32":
        layout = struct.Struct("II7Q")  # MEMORYSTATUSEX, which begins with its size
        status = ctypes.create_string_buffer(struct.pack("I", layout.size), layout.size)
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return layout.unpack(status)[2] or _ASSUMED_MEMORY
    with suppress(AttributeError, ValueError, OSError):
        if (pages := os.sysconf("SC_PHYS_PAGES")) > 0:
            return pages * os.sysconf("SC_PAGE_SIZE")
    return _ASSUMED_MEMORY


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The process's groups, in either version of cgroups, and their ancestors: each can limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _numbers(file: Path) -> list[int]:
    """Leaves out "max" and -1, which mean no limit."""
    return [int(word) for word in _read(file).split() if word.isdigit()]


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
