"""The figures' bookkeeping. No test depends on how fast anything is."""

import json
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from safetensors.torch import load_file

from aotpack.cli.bench import bench
from aotpack.runtime.bench.cost import cost_of
from aotpack.runtime.package import Package
from aotpack.runtime.replay import has_experts


def run(*arguments):
    result = CliRunner().invoke(bench, [*map(str, arguments), "--rounds", "1"])
    assert result.exit_code == 0, result.output
    return result


def test_the_figures_agree_with_each_other(tiny_package):
    report = json.loads(run(tiny_package, "--json", "--profile", "--max-model-len", 64).stdout)
    assert list(report["workloads"]) == ["prefill", "decode", "serve"]
    decode, cost = report["workloads"]["decode"], cost_of(Package.open(tiny_package))
    assert decode["requests"] == "1 x 8 in, 32 out"
    assert decode["tokens_per_second"] == pytest.approx(32 / decode["seconds"])
    read = decode["bandwidth_share"] * report["bytes_per_second"] * decode["seconds"]
    assert read == pytest.approx(32 * cost.step_bytes)
    assert {"paged_attention", "embedding"} < decode["op_seconds"].keys()
    assert 0 < sum(decode["op_seconds"].values()) < decode["seconds"]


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


def test_a_target_with_no_ceilings_still_gives_speeds(package):
    result = run(package("qwen3", "f32", "xpu"), "--device=cpu", "--profile", "--max-model-len=8")
    assert "tokens/s" in result.stdout and "bandwidth" not in result.stdout
    assert "cannot time its ops" in result.stderr
