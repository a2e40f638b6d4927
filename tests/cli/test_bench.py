"""The figures' bookkeeping. No test depends on how fast anything is."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from aotpack.builder.quantization.formats import FORMAT_BITS, encode
from aotpack.cli.bench import bench
from aotpack.runtime.bench import measure
from aotpack.runtime.bench.cost import cost_of
from aotpack.runtime.package import Package
from aotpack.runtime.replay import has_experts
from aotpack.targets import bandwidth
from aotpack.targets.cpu.run import ceilings
from aotpack.targets.cpu.run.executor import CpuExecutor

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def short_readings(monkeypatch):
    monkeypatch.setattr(ceilings, "_READING_SECONDS", 0)
    monkeypatch.setattr(ceilings, "_LARGER_THAN_CACHES", 8 << 20)


def run(*arguments):
    result = CliRunner().invoke(bench, [*map(str, arguments), "--rounds", "1"])
    assert result.exit_code == 0, result.output
    return result


def test_the_figures_agree_with_each_other(tiny_package):
    report = json.loads(run(tiny_package, "--json", "--profile", "--max-model-len", 64).stdout)
    assert list(report["workloads"]) == ["prefill", "decode", "serve"]
    decode = report["workloads"]["decode"]
    assert decode["requests"] == "1 x 8 in, 32 out"
    assert decode["tokens_per_second"] == pytest.approx(32 / decode["seconds"])
    assert report["bytes_per_second"] > 0 and report["int8_operations_per_second"] > 0
    assert decode["bandwidth_share"] > 0 and decode["int8_peak_share"] > 0
    assert {"paged_attention", "embedding"} < decode["op_seconds"].keys()
    assert 0 < sum(decode["op_seconds"].values()) < decode["seconds"]


def test_a_share_is_of_the_machine_as_it_was_during_the_run(tiny_package, monkeypatch):
    """Every step reads at 85% of a bandwidth that rises, run by run, to many times its start."""
    package, machine = Package.open(tiny_package), SimpleNamespace(now=0.0, readings=0)
    step_bytes, run_step = cost_of(package).step_bytes, CpuExecutor.run

    def read_ceilings(executor):
        machine.readings += 1
        return machine.readings * 1e9, machine.readings * 1e11

    def step(executor, program, inputs):
        stall = 10 if machine.readings == 5 else 1  # in the second round's decode alone
        machine.now += stall * step_bytes / (0.85 * (machine.readings + 0.5) * 1e9)
        return run_step(executor, program, inputs)

    monkeypatch.setattr(CpuExecutor, "ceilings", read_ceilings)
    monkeypatch.setattr(CpuExecutor, "run", step)
    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: machine.now))
    report = measure.measure(package, {"max_model_len": 8}, rounds=3, profile=False)
    shares = [result.bandwidth_share for result in report.workloads.values()]
    assert shares == pytest.approx([0.85] * 3)
    assert (report.bytes_per_second, report.int8_operations_per_second) == (5.5e9, 5.5e11)


def test_a_reading_is_the_rate_kept_up_and_not_that_of_the_best_moment(monkeypatch):
    clock = iter([0, 0.01, 0.06, 0.12])
    monkeypatch.setattr(ceilings, "_READING_SECONDS", 0.1)
    monkeypatch.setattr(ceilings, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    assert ceilings.sustained_rate(lambda: 4) == pytest.approx(3 * 4 / 0.12)


@pytest.mark.parametrize(("form", "centered"), [("int8", False), ("int4", False), ("int4", True)])
def test_a_matrix_costs_its_levels_and_its_scales(form, centered):
    weight = {"shape": [16, 128], "format": form} | ({"centered": True} if centered else {})
    node = {"name": "y", "op": "linear", "width": 16, "rows": "tokens"}
    graph = {"nodes": [node | {"arguments": {"weight": weight}}]}
    package = SimpleNamespace(manifest={"programs": {"decoder": {}}}, json=lambda _: graph)
    encoded = encode(torch.ones(16, 128), form, centered)
    levels = encoded.values.numel() * FORMAT_BITS[form] / 8
    assert cost_of(package).step_bytes == levels + encoded.scales.nbytes


def test_the_cost_is_that_of_the_checkpoints_matrices(package, checkpoint):
    files = checkpoint("qwen3").glob("*.safetensors")
    shapes = {name: x.shape for file in files for name, x in load_file(file).items()}
    shapes["head"] = shapes.pop("lm_head.weight", shapes.pop("model.embed_tokens.weight"))
    weights = sum(shape[0] * shape[1] for shape in shapes.values() if len(shape) == 2)
    cost = cost_of(Package.open(package("qwen3", "f32")))
    assert cost.step_bytes == 4 * weights
    assert cost.token_operations + cost.output_operations == 2 * weights


def test_routed_experts_cost_the_share_that_a_token_chooses():
    up, down = ({"shape": shape, "format": "f32"} for shape in ([8 * 32, 64], [8 * 64, 16]))
    arguments = {"ids": {"value": "ids"}, "experts": 8, "up": up, "down": down}
    nodes = [
        {"name": "ids", "op": "top_k", "width": 2, "arguments": {}},
        {
            "name": "y",
            "op": "routed_experts",
            "width": 64,
            "rows": "tokens",
            "arguments": arguments,
        },
    ]
    manifest = {"programs": {"decoder": {}}, "ops": {"routed_experts": "built in"}}
    package = SimpleNamespace(manifest=manifest, json=lambda _: {"nodes": nodes})
    assert cost_of(package).step_bytes == 2 * (32 * 64 + 64 * 16) * 4
    assert has_experts(package)


def test_a_pooling_package_has_no_decode(package):
    text = run(package("bert_reranker", "int8"), "--profile").stdout
    assert "Serve, by op" in text and "mm_encoder_attention" in text and "Decode" not in text


def test_a_target_with_no_ceilings_still_gives_speeds():
    result = run(FIXTURES / "format-1-cuda.pkg", "--device=cpu", "--profile", "--max-model-len=4")
    assert "tokens/s" in result.stdout and "bandwidth" not in result.stdout
    assert "cannot time its ops" in result.stderr


@pytest.mark.parametrize(("target", "name"), [("xpu", "xpu-embedder"), ("tpu", "tpu-check-route")])
def test_an_accelerator_gives_a_share_of_its_devices_bandwidth(target, name, monkeypatch):
    monkeypatch.setattr(f"aotpack.targets.{target}.run.bandwidth._COPIED_BYTES", 1 << 20)
    text = run(FIXTURES / f"format-1-{name}.pkg", "--device=cpu", "--max-model-len=4").stdout
    assert "GB/s" in text and "% of bandwidth" in text and "of peak" not in text


def test_a_copy_counts_what_it_reads_and_writes_in_its_fastest_round(monkeypatch):
    clock, seconds_each = SimpleNamespace(now=0), iter([9, 4, 2, 3, 5])

    def copy(passes):
        clock.now += passes * next(seconds_each)

    monkeypatch.setattr(bandwidth, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    assert bandwidth.copy_bandwidth(100, copy) == 100
