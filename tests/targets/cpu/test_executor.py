import os
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from aotpack.builder import build
from aotpack.builder.conformance.model_checks import five_ways, prompts_for
from aotpack.runtime import LLM, EngineError, PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import open_executor
from support.instruction_sets import is_x86, with_emulated_avx512
from support.packages import altered

STEP = {
    "token_ids": [[1], [2], [3]],
    "positions": [[0], [1], [16]],
    "output_rows": [[1], [2]],
    "query_starts": [[0], [2], [3]],
    "context_lengths": [[2], [17]],
    "block_table": [[0, 0], [1, 3]],
}
on_x86 = pytest.mark.skipif(not is_x86(), reason="it is about the x86 variants")


@pytest.fixture
def executor(tiny_package):
    with closing(
        open_executor(Package.open(tiny_package), EngineOptions().for_executor())
    ) as opened:
        opened.allocate_cache(4)
        yield opened


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token_ids": [[1], [475], [3]]}, "token_ids is out of range"),
        ({"token_ids": [[1], [-1], [3]]}, "token_ids is out of range"),
        ({"positions": [[0], [1], [512]]}, "positions is out of range"),
        ({"positions": [[0], [1]]}, "positions has the wrong shape"),
        ({"output_rows": [[3]]}, "output_rows is out of range"),
        ({"query_starts": [[0], [2], [4]]}, "do not cover"),
        ({"query_starts": [[0], [9], [3]]}, "do not increase"),
        ({"query_starts": [[0], [3]]}, "disagree"),
        ({"context_lengths": [[1], [17]]}, "shorter than its query"),
        ({"context_lengths": [[2], [33]]}, "longer than its block table"),
        ({"block_table": [[0, 0], [1, 4]]}, "block number"),
        ({"block_table": [[-1, 0], [1, 3]]}, "block number"),
    ],
    ids=str,
)
def test_native_code_checks_every_index(change, message, executor):
    assert executor.run("decoder", STEP)[0].shape == (2, 475)
    with pytest.raises(EngineError, match=message):
        executor.run("decoder", STEP | change)


@on_x86
def test_a_missing_feature_means_the_next_variant_or_its_name(tiny_package, tmp_path):
    def need_more(manifest):
        for library in manifest["target_settings"]["libraries"][:-1]:
            library["features"].append("avx1024")

    path = altered(tiny_package, tmp_path / "demanding.pkg", need_more)
    with LLM(path) as llm:
        assert llm.device == "portable"
    with pytest.raises(PackageError, match="avx1024, which this CPU lacks"):
        LLM(path, device="avx2")


def test_a_package_for_another_platform_names_both(tiny_package, tmp_path):
    def move(manifest):
        for library in manifest["target_settings"]["libraries"]:
            library["platform"] = "plan9-mips"

    with pytest.raises(PackageError, match="built for plan9-mips, and this host is"):
        LLM(altered(tiny_package, tmp_path / "foreign.pkg", move))


@on_x86
def test_every_variant_verifies_and_gives_identical_logits_in_every_way(checkpoint, tmp_path):
    with with_emulated_avx512():
        path = build(checkpoint("qwen3_vl_moe"), output=tmp_path / "all.pkg")
    variants = Package.open(path).manifest["verification"]["variants"]
    executed = [variant["name"] for variant in variants if variant["status"] == "executed"]
    assert {"avx512vnni", "avx2", "portable"} <= {
        name.removeprefix("emulated-") for name in executed
    }
    for device in executed:
        results = five_ways(path, prompts_for(path), device)
        assert all(outputs == results["alone"] for outputs in results.values()), device


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="it reads /proc")
def test_workers_fall_asleep_when_idle_and_end_on_close(tiny_package):
    def threads():
        return {task.name for task in Path("/proc/self/task").iterdir()}

    def states():
        return {Path("/proc/self/task", t, "stat").read_text().split(") ")[1][0] for t in workers}

    before = threads()
    executor = open_executor(Package.open(tiny_package), EngineOptions(threads=4).for_executor())
    workers = threads() - before
    executor.allocate_cache(4)
    executor.run("decoder", STEP)
    assert len(workers) == 3 and eventually(lambda: states() == {"S"})
    executor.close()
    assert eventually(lambda: not workers & threads())


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it sets the affinity")
def test_many_threads_on_one_core_still_finish_with_the_same_result(tiny_package):
    results = []

    def run(threads):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # this thread's, and its workers'
        with LLM(tiny_package, threads=threads, max_num_batched_tokens=3) as llm:
            results.append(llm.logits(list(range(300))))

    for threads in (1, 16):
        (pinned := threading.Thread(target=run, args=[threads])).start()
        pinned.join()
    assert np.array_equal(*results)


def eventually(condition):
    return any(condition() or time.sleep(0.02) for _ in range(1500))
