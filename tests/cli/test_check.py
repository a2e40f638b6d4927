"""`aotpack check`: its verdicts are a build's, and its sizes are those of real packages."""

import json
import re
import shutil

import pytest
from click.testing import CliRunner

from aotpack.builder import BuildError, build
from aotpack.builder.forecast import stages
from aotpack.builder.forecast.stages import forecast
from aotpack.builder.quantization import quantize
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.files import CheckpointFiles
from aotpack.cli.main import main
from aotpack.runtime.package import Package
from aotpack.targets.cpu.build.compiler import CpuCompiler
from support.checkpoints import write_text_model


def check(*arguments):
    result = CliRunner().invoke(main, ["check", *map(str, arguments)])
    assert isinstance(result.exception, SystemExit | None), result.exception
    return result


@pytest.fixture
def no_weights(monkeypatch):
    """Every download or read of weights begins with one of these two."""
    for method in ("weight_files", "module_weight_file"):
        monkeypatch.setattr(CheckpointFiles, method, lambda *_: pytest.fail("weights are wanted"))


@pytest.fixture
def config_alone(checkpoint, tmp_path, no_weights):
    def copy(name, **changes):
        config = json.loads((checkpoint(name) / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return tmp_path

    return copy


def test_a_config_alone_gives_each_formats_size_or_refusal(config_alone):
    result = check(config_alone("llama"), "--kv-cache-dtype", "int8", "--max-model-len", 100)
    rows = dict(line.split(maxsplit=1) for line in result.stdout.splitlines())
    assert result.exit_code == 0 and "no tokenizer" in result.stderr
    assert list(rows) == ["Model", "Memory", "f32", "bf16", "int8", "int4"]
    assert rows["Model"].endswith("(LlamaForCausalLM) builds for cpu")
    assert rows["Memory"] == "is for one request of 100 tokens; the model takes 512"
    assert rows["f32"].startswith("refused: --kv-cache-dtype int8 does not go with")
    sizes = r"package \S+ KiB, memory (\S+) KiB \(weights (\S+) KiB, cache (\d+) bytes a token\)"
    memory, weights, cache = map(float, re.fullmatch(sizes, rows["int8"]).groups())
    assert memory - weights == pytest.approx(100 * cache / 1024, abs=0.1)


def test_the_cache_of_cpu_is_that_of_its_package(checkpoint, package):
    settings = Package.open(package("llama")).manifest["target_settings"]
    per_token = forecast(checkpoint("llama")).formats["f32"].cache_per_token
    assert per_token * settings["block_size"] == settings["block_bytes"]


def test_a_window_counts_only_the_tokens_that_it_sees(checkpoint):
    found = forecast(checkpoint("gemma3")).formats["f32"]
    assert found.memory(100) - found.weights == (100 + 9) * found.cache_per_token / 2


@pytest.mark.parametrize(
    ("changes", "flags", "reason"),
    [
        ({"model_type": "unheard_of"}, [], "unknown model_type 'unheard_of'"),
        ({"is_causal": False}, [], "its attention is not causal"),
        ({}, ["--topology", "v6e"], "--topology is not an option of the cpu target"),
        ({}, ["--revision", "main"], "--revision is for a hub id"),
        pytest.param({"head_dim": 1024}, [], "takes heads up to", marks=pytest.mark.slow),
        pytest.param({}, ["--max-model-len", 513], "limit of 512", marks=pytest.mark.slow),
    ],
)
def test_a_refusal_gives_its_reason_and_exits_1(changes, flags, reason, config_alone):
    result = check(config_alone("llama", **changes), *flags)
    assert (result.exit_code, result.stdout) == (1, "") and reason in result.stderr


def test_a_method_of_quantization_is_known_from_the_config(config_alone):
    awq = {"quant_method": "awq", "bits": 4}
    assert forecast(config_alone("llama", quantization_config=awq)).formats["int4"].weights
    with pytest.raises(BuildError, match="version 'gemv'"):
        forecast(config_alone("llama", quantization_config=awq | {"version": "gemv"}))


def test_a_buffer_that_is_never_saved_needs_no_weights(config_alone):
    source = Checkpoint(config_alone("llama"))
    assert source.weight("model.rotary_emb.inv_freq").values()[0] == 1


def test_a_graph_that_needs_weights_is_an_error_and_no_download(config_alone, monkeypatch):
    monkeypatch.setattr(stages, "capture_programs", lambda x: x.weight("lm_head.weight").read())
    with pytest.raises(BuildError, match="the config alone cannot tell"):
        forecast(config_alone("llama"))


@pytest.mark.slow
def test_settings_beside_the_config_are_refused_as_in_a_build(checkpoint, tmp_path, no_weights):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"num_beams": 4}')
    with pytest.raises(BuildError, match="num_beams"):
        forecast(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "convert"), [("bert_reranker", None), ("llama", "embed")])
def test_a_pooling_model_needs_no_tokenizer_either(name, convert, config_alone):
    found = forecast(config_alone(name), convert=convert)
    assert found.architecture == ("LlamaModel" if convert else "BertForSequenceClassification")
    assert bool(found.formats["int8"].cache_per_token) == bool(convert)


@pytest.mark.slow
def test_a_target_that_states_no_cache_is_taken_to_keep_keys_and_values(config_alone, monkeypatch):
    monkeypatch.delattr(CpuCompiler, "cache_bytes_per_token")
    formats = forecast(config_alone("llama")).formats
    # Two layers each keep keys and values of two heads, 20 wide.
    assert (formats["f32"].cache_per_token, formats["int8"].cache_per_token) == (640, 320)


@pytest.fixture(scope="module")
def wide_hybrid(tmp_path_factory):
    """Tied, with experts, a cache and state. It is large enough to outweigh a package's code."""
    sizes = {"vocab_size": 32768, "hidden_size": 1024, "intermediate_size": 1024, "head_dim": 128}
    sizes |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    sizes |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    folder = tmp_path_factory.mktemp("wide")
    return write_text_model("qwen3_next", folder, tie_word_embeddings=True, **sizes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "weights"), [("cpu", "f32"), ("cpu", "int8"), ("xpu", "int8"), ("cuda", "int4")]
)
def test_the_sizes_are_those_of_a_package(target, weights, wide_hybrid, tmp_path, monkeypatch):
    monkeypatch.setattr(quantize, "calibrate", lambda *_: None)  # it would take minutes
    path = build(wide_hybrid, target=target, weights=weights, output=tmp_path / "a", verify=False)
    package, found = Package.open(path), forecast(wide_hybrid, target=target).formats[weights]
    assert found.package == pytest.approx(package.size, rel=0.03)
    if target == "cpu":
        settings = package.manifest["target_settings"]
        assert found.state == pytest.approx(settings["state_bytes"], rel=0.03)
        assert found.cache_per_token * settings["block_size"] == settings["block_bytes"]
