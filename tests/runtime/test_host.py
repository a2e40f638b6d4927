import os

import pytest

from aotpack.runtime import OptionError
from aotpack.runtime.host import usable_memory, usable_threads
from aotpack.runtime.sizes import parse_size


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("4:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "200000"}, 2),
        ("4:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 8),
    ],
)
def test_threads_keep_to_the_affinity_and_the_quota(
    membership, files, threads, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    write_cgroups(tmp_path, membership, files | {"cpu,cpuacct/cpu.cfs_period_us": "100000"})
    assert usable_threads(tmp_path) == threads


def test_memory_keeps_to_the_limit(tmp_path):
    write_cgroups(tmp_path, "0::/a", {"a/memory.max": "1048576", "memory.max": "max"})
    assert usable_memory(tmp_path) == 1 << 20


def test_sizes():
    sizes = [parse_size(text, "size") for text in (1000, "1000", "2G", "1.5k", "512MiB")]
    assert sizes == [1000, 1000, 2 << 30, 1536, 512 << 20]
    with pytest.raises(OptionError, match="--flag"):
        parse_size("-2 apples", "--flag")


def write_cgroups(root, membership, files):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
