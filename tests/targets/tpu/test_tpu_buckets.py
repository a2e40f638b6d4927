"""What a build says of each bucket, and what it does when libtpu refuses one."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from aotpack.builder import Progress, build
from aotpack.builder.errors import BuildError
from aotpack.runtime import LLM
from aotpack.runtime.package import Package
from aotpack.targets.tpu.build import compiler, libtpu, libtpu_worker
from aotpack.targets.tpu.run import executor
from aotpack.targets.tpu.run.describe import describe
from aotpack.targets.tpu.run.index import INDEX
from aotpack.targets.tpu.run.pjrt import cpu_devices
from support import reference
from support.checkpoints import write_text_model
from support.libtpu_stand_in import compile_on_the_cpu

ABOUT = 1.3  # times the bytes of the weights and the cache. Activations move too.


class Recorded(Progress):
    def __init__(self):
        self.stages, self.warnings = [], []

    def stage(self, title, total=None):
        self.stages.append(title)

    def warn(self, message):
        self.warnings.append(message)


def build_buckets(source, folder, weights="f32", progress=None):
    options = {"token_buckets": "16,512", "kv_cache_memory": "1M"}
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
    assert first.startswith("libtpu cannot compile decoder-16") and "tpu_custom_call" in first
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
def test_the_estimate_shows_a_compiler_that_writes_out_its_scaled_weights(monkeypatch, tmp_path):
    """XLA's CPU compiler does so, where libtpu scales inside the product."""
    compile_on_the_cpu(monkeypatch)
    assert 1 / ABOUT < decode_traffic(tmp_path / "floats", "f32") < ABOUT
    assert decode_traffic(tmp_path / "levels", "int8") > 3
