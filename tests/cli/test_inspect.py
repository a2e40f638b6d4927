"""What `inspect` says of a package's digest, memory and origin."""

import hashlib
import json
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from aotpack.builder.package_writer import writing
from aotpack.cli.main import main
from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.package import Package
from aotpack.runtime.package.working_set import working_bytes
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.sizes import format_size
from aotpack.runtime.targets import find_target, open_executor
from support.packages import altered

FIXTURES = Path(__file__).parents[1] / "fixtures"
CPU, TPU = FIXTURES / "format-1.pkg", FIXTURES / "format-1-tpu-check-route.pkg"


def aotpack(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def inspected(path):
    rows = (line.strip().partition("  ") for line in aotpack("inspect", path).splitlines())
    return {name: text.strip() for name, _, text in rows}


def test_the_digest_is_that_of_the_whole_file():
    digest = hashlib.sha256(CPU.read_bytes()).hexdigest()
    assert inspected(CPU)["SHA-256"] == digest
    assert json.loads(aotpack("inspect", CPU, "--json"))["sha256"] == digest


@pytest.mark.parametrize("name", ["cpu", "cuda", "xpu", "tpu"])
def test_the_cache_and_the_state_are_those_that_the_executor_has(name, package):
    paths = {
        "cpu": lambda: package("qwen3_next"),
        "cuda": lambda: FIXTURES / "format-1-cuda-vision-recurrent.pkg",
        "xpu": lambda: FIXTURES / "format-1-xpu-vision-recurrent.pkg",
        "tpu": lambda: TPU,
    }
    path, options = paths[name](), EngineOptions(device="cpu", threads=1).for_executor()
    with closing(open_executor(Package.open(path), options)) as executor:
        cache = executor.block_bytes / executor.block_size * 1000
        state = executor.state_bytes and f"{format_size(executor.state_bytes)} for each request"
    rows = inspected(path)
    assert rows["Memory, cache"] == f"{format_size(cache)} for each 1,000 tokens"
    assert rows.get("Memory, state", 0) == state
    assert ("snapshots" in rows["Prefix caching"]) == bool(state)
    assert rows["Logits after a hit"].startswith("identical" if name == "cpu" else "may differ")


def test_a_windows_memory_is_given_apart(package):
    rows, settings = inspected(package("gemma3")), Package.open(package("gemma3")).manifest
    token_bytes = settings["target_settings"]["block_bytes"] / 16
    assert rows["Memory, cache"] == f"{format_size(token_bytes * 1000)} for each 1,000 tokens"
    assert rows["Memory, window of 9"] == f"about {format_size(token_bytes * 9)} for each request"


def test_every_released_package_is_described_with_no_library_of_its_target():
    paths = sorted(map(str, FIXTURES.glob("*.pkg")))
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["jax", "onnxruntime", "openvino", "aotpack.builder"]))
from aotpack.cli.main import main
for path in {paths!r}:
    main(["inspect", path], standalone_mode=False)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.count("Memory, weights") == printed.count("Memory, working set") == len(paths)


def test_the_working_set_counts_a_value_until_its_last_use():
    def value(name, width, *operands, rows="tokens"):
        shape = {"name": name, "rows": rows, "multiple": 1, "width": width}
        return shape | {"arguments": {"parts": [{"value": x} for x in operands]}}

    nodes = [value("a", 1, "x"), value("b", 20, "a"), value("c", 30, "b"), value("d", 5, "a", "c")]
    graph = {
        "inputs": [value("x", 100), value("cache", None, rows="blocks")],
        "nodes": [*nodes, value("y", 1000, "d", rows="outputs")],
        "outputs": ["y"],
    }
    package = SimpleNamespace(json=lambda _: graph)
    found = working_bytes(package, "decoder", {"tokens": 10, "outputs": 2})
    assert found == 4 * (10 * (100 + 1 + 20 + 30) + 2 * 1000)


@pytest.mark.slow
def test_a_real_models_working_set_is_what_a_step_takes(smollm_package):
    with LLM(smollm_package) as llm:
        llm.generate([[5] * 512], SamplingParams(max_tokens=1))
        workspace = llm._frontend.engine.executor._workspaces["decoder"].size
    logits = 64 * 4 * Package.open(smollm_package).manifest["model"]["vocab_size"]
    _, mebibytes, *_ = inspected(smollm_package)["Memory, working set"].split()
    assert float(mebibytes) == pytest.approx((workspace + logits) / 2**20, rel=0.1)


def test_a_cpu_package_names_its_platforms(tmp_path):
    def add_a_platform(manifest):
        libraries = manifest["target_settings"]["libraries"]
        libraries.append(libraries[0] | {"platform": "macos-arm64"})

    assert inspected(CPU)["Target"] == "cpu, platform linux-x86_64, kv_cache_dtype auto"
    both = inspected(altered(CPU, tmp_path / "a.pkg", add_a_platform))
    assert "platform linux-x86_64 and macos-arm64," in both["Target"]


def test_a_tpu_package_names_its_libtpu_and_its_compiled_cache(tmp_path):
    settings = {
        "libtpu": "PJRT C API\nTFRT TPU v5 lite\nBuilt on Jan 1",
        "blocks": 512,
        "bytes_per_chip": {"weights": 1 << 20, "cache": 16 << 20, "state": 0, "programs": 3 << 20},
    }
    path = altered(TPU, tmp_path / "a.pkg", lambda m: m["target_settings"].update(settings))
    rows = inspected(path)
    assert rows["libtpu"] == "PJRT C API TFRT TPU v5 lite Built on Jan 1"
    assert rows["Compiled-in cache"] == "16.0 MiB, for 16,384 tokens"
    assert rows["On each chip"] == "20.0 MiB (weights 1.0 MiB, cache 16.0 MiB, programs 3.0 MiB)"


def test_a_target_that_cannot_say_leaves_the_other_rows(tmp_path, monkeypatch):
    absent = inspected(altered(CPU, tmp_path / "a.pkg", lambda m: m.update(target="absent")))
    assert "unknown target 'absent'" in absent["Memory"]
    newer = inspected(altered(CPU, tmp_path / "b.pkg", lambda m: m.update(target_settings={})))
    assert "cannot read this package" in newer["Memory"]
    silent = replace(find_target("cpu"), describer=None)
    monkeypatch.setattr("aotpack.cli.describe.find_target", lambda _: silent)
    rows = inspected(CPU)
    assert rows["Memory"] == "not stated by the cpu target" and "Memory, working set" in rows
    assert absent["Context"] == newer["Context"] == rows["Context"]


def test_the_base_and_the_adapter_are_named_and_their_documents_unpacked(tmp_path):
    assert not inspected(CPU).keys() & {"Licence", "Adapter", "Quantized by", "Documents"}
    old, documents = Package.open(CPU), {"source/LICENSE": b"a", "adapter/README.md": b"b"}
    adapter = {"model": "us/lora", "revision": "c0ffee", "license": "mit"}
    source = old.manifest["source"] | {
        "license": "apache-2.0",
        "documents": ["source/LICENSE"],
        "quantization": "gptq",
        "adapter": adapter | {"documents": ["adapter/README.md"]},
    }
    with writing(path := tmp_path / "a.pkg") as writer:
        for name in old.manifest["members"]:
            writer.add(name, [old.view(name)])
        for name, content in documents.items():
            writer.add(name, content)
        writer.add_manifest(old.manifest | {"source": source, "members": writer.members})
    assert inspected(path).items() >= {
        ("Licence", "apache-2.0"),
        ("Documents", "source/LICENSE"),
        ("Quantized by", "gptq, in the checkpoint"),
        ("Adapter", "us/lora"),
        ("its revision", "c0ffee"),
        ("its licence", "mit"),
        ("its documents", "adapter/README.md"),
    }
    aotpack("unpack", path, tmp_path / "out")
    assert {name: (tmp_path / "out" / name).read_bytes() for name in documents} == documents
