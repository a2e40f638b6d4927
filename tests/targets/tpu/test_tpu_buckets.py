"""What a build says of each bucket, and what it does when libtpu refuses one."""

import signal
import subprocess
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from aotpack.builder import Progress, build
from aotpack.builder.errors import BuildError
from aotpack.runtime import LLM
from aotpack.runtime.package import Package
from aotpack.targets.tpu.build import compiler, libtpu, libtpu_worker
from aotpack.targets.tpu.build.topology import Topology
from aotpack.targets.tpu.run import executor, modules
from aotpack.targets.tpu.run.describe import describe
from aotpack.targets.tpu.run.index import INDEX
from aotpack.targets.tpu.run.pjrt import cpu_devices
from support import reference
from support.checkpoints import write_text_model
from support.libtpu_stand_in import compile_on_the_cpu
from support.tpu_buckets import refused_buckets

ABOUT = 1.3  # times the bytes of the weights and the cache. Activations move too.


class Recorded(Progress):
    def __init__(self):
        self.stages, self.warnings = [], []

    def stage(self, title, total=None):
        self.stages.append(title)

    def warn(self, message):
        self.warnings.append(message)


def build_buckets(source, folder, weights="f32", progress=None, cache="1M"):
    options = {"token_buckets": "16,512", "kv_cache_memory": cache}
    keywords = {"target_options": options, "verify": False, "progress": progress or Progress()}
    path = build(source, target="tpu", weights=weights, output=folder / "m.pkg", **keywords)
    return Package.open(path)


@pytest.fixture(scope="module")
def refused(checkpoint, tmp_path_factory):
    """A package whose kernels the compiler refused, and what its build said."""
    with pytest.MonkeyPatch.context() as patch:
        compile_on_the_cpu(patch)
        folder, progress = tmp_path_factory.mktemp("refused"), Recorded()
        return build_buckets(checkpoint("llama"), folder, progress=progress), progress


@pytest.mark.slow
def test_a_build_names_each_bucket_as_it_compiles(refused):
    assert [title for title in refused[1].stages if title.startswith("Compiling")] == [
        "Compiling decoder-16 for v5e:1x1 (1 of 2)",
        "Compiling decoder-512 for v5e:1x1 (2 of 2)",
    ]


@pytest.mark.slow
def test_a_refused_kernel_gives_way_to_plain_ops_and_the_user_is_told(
    refused, checkpoint, monkeypatch, caplog
):
    package, progress = refused
    first, _ = (message for message in progress.warnings if "plain ops in place" in message)
    assert first.startswith("decoder-16 gets plain ops") and "tpu_custom_call" in first
    assert refused_buckets(package) == ["decoder-16", "decoder-512"]
    assert describe(package).facts["Bucket decoder-16"].endswith("libtpu refused a Pallas kernel")

    monkeypatch.setattr(executor, "tpu_devices", lambda: cpu_devices(1))
    package.manifest["target_settings"]["device_kind"] = "cpu"
    ids = list(range(3, 50))
    with LLM(package) as llm:
        assert llm.device == "tpu"
        logits = llm.logits(ids)
    np.testing.assert_allclose(logits, reference.logits(checkpoint("llama"), ids), atol=2e-4)
    assert "Recompiling" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message", "tries"),
    [
        ("llama", "Mosaic failed", 2),
        ("llama", "RESOURCE_EXHAUSTED: out of hbm", 1),
        ("llama", "RESOURCE_EXHAUSTED: out of memory space vmem, with an operand in hbm", 2),
        ("mamba2", "no kernel is at fault", 1),
    ],
)
def test_what_plain_ops_cannot_cure_fails_the_build(
    name, message, tries, checkpoint, monkeypatch, tmp_path
):
    calls = []

    def refuse(bucket, module, topology, shards):
        calls.append(bucket)
        raise libtpu._refusal(bucket, topology, message)

    monkeypatch.setattr(compiler, "compile_module", refuse)
    with pytest.raises(BuildError, match=f"decoder-16 .*{message}"):
        build_buckets(checkpoint(name), tmp_path)
    assert calls == ["decoder-16"] * tries


@pytest.mark.slow
def test_paged_attention_stays_when_the_experts_kernel_is_refused(monkeypatch, tmp_path):
    def refuse_experts(bucket, module, topology, shards):
        if "@gmm" in str(modules.parse(module)):
            raise libtpu.RefusedError("Mosaic failed")
        return libtpu.Compiled(b"", "", 0, 0, None)

    monkeypatch.setattr(compiler, "compile_module", refuse_experts)
    sizes = {"hidden_size": 384, "moe_intermediate_size": 128}
    package = build_buckets(write_text_model("qwen3_moe", tmp_path / "model", **sizes), tmp_path)
    assert refused_buckets(package) == ["decoder-16", "decoder-512"]
    assert b"ragged_paged_attention" in bytes(package.view("tpu/decoder-16.mlirbc"))


@pytest.mark.parametrize(("end", "is_refusal"), [("SIGABRT", True), ("SIGKILL", False)])
def test_a_compiler_that_is_killed_has_refused_nothing(end, is_refusal, monkeypatch):
    ended = SimpleNamespace(returncode=-getattr(signal, end), stdout="", stderr="")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: ended)
    with pytest.raises(BuildError, match="cannot compile m for v5e:1x1: status -") as caught:
        libtpu.compile_module("m", b"", Topology("v5e", "1x1"), 1)
    assert isinstance(caught.value, libtpu.RefusedError) == is_refusal


@pytest.mark.slow
def test_a_host_that_refuses_an_encoders_kernel_runs_plain_ops(
    checkpoint, package, monkeypatch, tmp_path, caplog
):
    accepted = libtpu.Compiled(b"", "another libtpu", 0, 0, None)
    monkeypatch.setattr(compiler, "compile_module", lambda *_: accepted)
    monkeypatch.setattr(executor, "tpu_devices", lambda: cpu_devices(1))
    texts = ["the cat sat", "Rain fell on the roof."]
    built = build_buckets(checkpoint("bert_embedder"), tmp_path)
    with LLM(built) as llm, LLM(package("bert_embedder")) as on_cpu:
        np.testing.assert_allclose(llm.embed(texts), on_cpu.embed(texts), atol=2e-5)
    assert "Using plain ops, since tpu/encoder-16.mlirbc does not compile" in caplog.text


def test_a_compiler_with_no_cost_analysis_still_builds():
    def unimplemented():
        raise jax.errors.JaxRuntimeError("UNIMPLEMENTED")

    for analyse in (unimplemented, dict):
        assert libtpu_worker._cost(SimpleNamespace(cost_analysis=analyse)) is None


def decode_traffic(folder, weights):
    """The bytes that XLA expects the smallest bucket to move, over its weights and cache."""
    sizes = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 1}
    package = build_buckets(write_text_model("llama", folder / "model", **sizes), folder, weights)
    held = package.manifest["target_settings"]["bytes_per_chip"]
    bucket = package.json(INDEX)["programs"]["decoder"]["buckets"][0]
    return bucket["cost"]["bytes"] / (held["weights"] + held["cache"])


@pytest.mark.slow
@pytest.mark.libtpu
@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_a_decode_step_reads_about_its_weights_and_cache(weights, tmp_path):
    assert 1 / ABOUT < decode_traffic(tmp_path, weights) < ABOUT


@pytest.mark.slow
@pytest.mark.libtpu
@pytest.mark.parametrize("head_dim", [128, 256])
def test_no_step_copies_the_cache(head_dim, tmp_path):
    source = write_text_model("gemma3", tmp_path / "model", head_dim=head_dim)
    package = build_buckets(source, tmp_path, "int8", cache="2G")
    held = package.manifest["target_settings"]["bytes_per_chip"]
    assert held["programs"] < held["cache"] / 8 and not refused_buckets(package)


@pytest.mark.slow
def test_the_estimate_shows_a_compiler_that_writes_out_its_scaled_weights(monkeypatch, tmp_path):
    """XLA's CPU compiler does so, where libtpu scales inside the product."""
    compile_on_the_cpu(monkeypatch)
    assert 1 / ABOUT < decode_traffic(tmp_path / "floats", "f32") < ABOUT
    assert decode_traffic(tmp_path / "levels", "int8") > 3
