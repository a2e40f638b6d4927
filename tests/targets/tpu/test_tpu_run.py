"""Finding a device, and loading onto it."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from aotpack.builder import build
from aotpack.runtime import LLM
from aotpack.runtime.errors import EngineError, OptionError, PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.replay import replay
from aotpack.targets.tpu.build import libtpu
from aotpack.targets.tpu.run import chips, executor
from aotpack.targets.tpu.run.describe import describe
from aotpack.targets.tpu.run.executor import TpuExecutor
from aotpack.targets.tpu.run.index import INDEX
from aotpack.targets.tpu.run.pjrt import cpu_devices
from support import reference
from support.checkpoints import write_text_model
from support.libtpu_stand_in import compile_on_the_cpu

without_a_tpu = pytest.mark.skipif(bool(chips.attached_chips()), reason="this host has a TPU")

RUN_AND_LIST_LIBRARIES = """
import sys
from pathlib import Path
from aotpack.runtime import LLM, targets

assert targets.executor_class(targets.find_target("tpu")).find_device() is None
with LLM(sys.argv[1], device="cpu", max_num_batched_tokens=16) as llm:
    llm.logits([5, 6])
import jax

jax.devices()
assert not {"torch", "transformers", "aotpack.builder"} & sys.modules.keys()
print(Path("/proc/self/maps").read_text())
"""


@without_a_tpu
@pytest.mark.libtpu
def test_running_loads_neither_libtpu_nor_torch(v5e_package):
    # Should libtpu be loaded after all, these keep it off the network.
    environment = os.environ | libtpu.ENVIRONMENT
    del environment["JAX_PLATFORMS"]
    command = [sys.executable, "-c", RUN_AND_LIST_LIBRARIES, v5e_package]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "jaxlib" in result.stdout and "libtpu" not in result.stdout


@pytest.mark.libtpu
def test_only_a_tpu_on_the_pci_bus_counts(monkeypatch, tmp_path):
    def attach(slot, vendor, device):
        (tmp_path / slot).mkdir()
        (tmp_path / slot / "vendor").write_text(vendor + "\n")
        (tmp_path / slot / "device").write_text(device + "\n")

    monkeypatch.setattr(chips, "PCI_DEVICES", tmp_path)
    attach("network card", "0x1ae0", "0x0042")
    attach("another maker's", "0x8086", "0x0063")
    assert TpuExecutor.find_device() is None
    attach("tpu", "0x1ae0", "0x006f")
    assert (chips.attached_chips(), TpuExecutor.find_device()) == (["v6e"], "tpu")


@without_a_tpu
def test_nothing_falls_back_silently(v5e_package, caplog):
    with pytest.raises(PackageError, match=r"no TPU.*pass --device cpu"):
        LLM(v5e_package)
    with LLM(v5e_package, device="cpu"):
        (record,) = [r for r in caplog.records if "check route" in r.message]
    assert (record.name, record.levelname) == ("aotpack", "WARNING")
    assert Package.open(v5e_package).manifest["verification"]["variants"][0]["status"] == "by proxy"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "avx2"}, "--device avx2 is not among"),
        ({"max_num_batched_tokens": 513}, "largest bucket of 512"),
        ({"max_num_seqs": 65}, "--max-num-seqs 65 is above the package's 64"),
    ],
)
def test_options_beyond_the_package_are_refused(v5e_package, options, message):
    with pytest.raises(OptionError, match=message):
        LLM(v5e_package, **{"device": "cpu"} | options)


def step(tokens, output_rows):
    columns = {
        "token_ids": [7] * tokens,
        "positions": range(tokens),
        "output_rows": output_rows,
        "query_starts": [0, tokens],
        "context_lengths": [tokens],
        "block_table": [0],
        "block_table_1": [1],
    }
    return {name: np.array(values, np.int32).reshape(-1, 1) for name, values in columns.items()}


def test_a_step_takes_the_smallest_bucket_donates_the_cache_and_returns_its_own_rows(v5e_package):
    running = TpuExecutor(Package.open(v5e_package), EngineOptions(device="cpu").for_executor())
    running.allocate_cache(2)
    before = list(running._caches["decoder"])
    results = [running.run("decoder", step(16, rows))[0] for rows in ([], [2], [0, 1, 2])]
    assert [logits.shape for logits in results] == [(0, 475), (1, 475), (3, 475)]
    assert np.array_equal(results[1][0], results[2][2]) and results[1].flags.writeable
    assert all(pages.is_deleted() for pages in before)
    assert list(running._executables) == [("decoder", 0)]
    with pytest.raises(EngineError, match="given 513 tokens, and its largest bucket takes 512"):
        running.run("decoder", step(513, []))


def test_layers_that_share_an_array_of_the_cache_write_to_it_in_place(v5e_package):
    running = TpuExecutor(Package.open(v5e_package), EngineOptions(device="cpu").for_executor())
    running.allocate_cache(256)
    (pages,) = running._caches["decoder"]  # of both layers
    memory = running.executable("decoder", 0).get_compiled_memory_stats()
    assert memory.temp_size_in_bytes < pages.nbytes / 4


class Warnings(list):
    stage = advance = lambda *_, **__: None
    warn = list.append


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """A model and its package, with PJRT's CPU client in the place of libtpu. The Pallas kernel
    takes no such heads in f32, so all of its modules run on that client."""
    folder, warnings = tmp_path_factory.mktemp("stand-in"), Warnings([""])
    source = write_text_model("llama", folder / "model", head_dim=136, num_hidden_layers=1)
    with pytest.MonkeyPatch.context() as patch:
        compile_on_the_cpu(patch)
        options = {"token_buckets": "512", "kv_cache_memory": "4M"}
        keywords = {"target_options": options, "verify": False, "progress": warnings}
        path = build(source, target="tpu", weights="f32", output=folder / "m.pkg", **keywords)
    assert "use plain attention" in warnings[-1]
    return source, path


@pytest.fixture
def on_a_stand_in(stand_in, monkeypatch):
    monkeypatch.setattr(executor, "tpu_devices", lambda: cpu_devices(1))
    package = Package.open(stand_in[1])
    package.manifest["target_settings"]["device_kind"] = "cpu"
    return package


@pytest.mark.parametrize("fault", [None, "another libtpu", "an executable that does not load"])
def test_recompiles_only_if_it_must_and_says_so(stand_in, on_a_stand_in, fault, caplog):
    package, ids = on_a_stand_in, list(range(3, 50))
    if fault == "another libtpu":
        package.manifest["target_settings"]["libtpu"] = "Built on Jan 1"
    elif fault:
        view = package.view
        package.check_members = lambda: None
        package.view = lambda name: view(name)[:40] if name.endswith(".pjrt") else view(name)
    with LLM(package, kv_cache_memory="2M") as llm:
        assert llm.device == "tpu"
        np.testing.assert_allclose(llm.logits(ids), reference.logits(stand_in[0], ids), atol=2e-4)
    assert ("Recompiling from the package's StableHLO" in caplog.text) == bool(fault)
    assert ("Built on Jan 1" in caplog.text) == (fault == "another libtpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert_reranker", "mamba2"])
def test_a_package_with_no_cache_loads_its_executables_at_the_start(
    name, checkpoint, monkeypatch, tmp_path, caplog
):
    compile_on_the_cpu(monkeypatch)
    monkeypatch.setattr(executor, "tpu_devices", lambda: cpu_devices(1))
    keywords = {"output": tmp_path / "m.pkg", "target_options": {"token_buckets": "512"}}
    package = Package.open(build(checkpoint(name), target="tpu", weights="f32", **keywords))
    package.manifest["target_settings"]["device_kind"] = "cpu"
    with LLM(package) as llm:
        loaded = {program for program, _ in llm._frontend.engine.executor._executables}
        assert (llm.device, loaded) == ("tpu", package.manifest["programs"].keys())
    assert replay(package, None).startswith("tpu is ")
    assert "Recompiling" not in caplog.text


@pytest.mark.slow
def test_an_automatic_cache_has_a_full_context_in_each_cache_group(tmp_path, monkeypatch):
    source = write_text_model("gemma3", tmp_path / "model", head_dim=136)
    compile_on_the_cpu(monkeypatch)
    keywords = {"target_options": {"token_buckets": "512"}, "verify": False}
    path = build(source, target="tpu", weights="f32", output=tmp_path / "m.pkg", **keywords)
    row = describe(Package.open(path)).facts["Compiled-in cache"]
    assert row == f"256.0 MiB, for {2 * 64 * 512:,} tokens, which 2 cache groups share"


def test_inspect_gives_xlas_estimate_for_each_bucket(on_a_stand_in):
    (bucket,) = on_a_stand_in.json(INDEX)["programs"]["decoder"]["buckets"]
    found = describe(on_a_stand_in)
    assert bucket["cost"]["bytes"] > found.weight_bytes and bucket["cost"]["flops"] > 512 * 1e4
    row = r"0\.\d\d GFLOP and [\d.]+ MiB moved on each chip \(XLA's estimate, not measured\)"
    assert re.fullmatch(row, found.facts["Bucket decoder-512"])


def test_a_cache_above_the_compiled_one_is_refused(on_a_stand_in):
    with pytest.raises(OptionError, match=r"compiled for a cache of 4\.0 MiB, not 8\.0 MiB"):
        LLM(on_a_stand_in, kv_cache_memory="8M")


def test_too_few_chips_are_refused(sharded_v6e_package, monkeypatch):
    monkeypatch.setattr(executor, "tpu_devices", lambda: cpu_devices(1))
    with pytest.raises(PackageError, match="sharded over 4 chips, and this host has 1"):
        LLM(sharded_v6e_package)
