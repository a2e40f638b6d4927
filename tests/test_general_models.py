"""Whole packages of models whose layers are not Llama's, against transformers."""

import numpy as np
import pytest
import torch
import transformers

from aotpack.builder import UnsupportedModelError, build
from aotpack.builder.capture.programs import capture_programs
from aotpack.builder.conformance import check_model, check_pooling_model
from aotpack.builder.conformance.model_checks import five_ways, prompts_for
from aotpack.builder.lowering.backend import Backend
from aotpack.builder.ops import ATTENTIONS, PRIMITIVES
from aotpack.builder.progress import Progress
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.runtime import LLM
from aotpack.runtime.package import Package
from aotpack.targets.cpu.build.lowerings import LOWERINGS
from support import reference
from support.census.checkpoints import write_checkpoint
from support.graphs import op_names
from support.pooling_checkpoints import BIASED_ENCODERS, write_pooling_model

slow = pytest.mark.slow

TYPES = [
    *("gpt2", "opt", "phi", "stablelm", "cohere2", "glm4", "glm4_moe", "ernie4_5", "ministral3"),
    *("deepseek_v3", "gpt_oss", "gemma4_text", "llama4_text", "lfm2_moe", "nemotron_h"),
    *("bloom", "gpt_neo", "gptj"),  # ALiBi, a mask of its own, and a table of angles
]
GPT2 = "openai-community/gpt2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
MODERNBERT = "answerdotai/ModernBERT-base"
LONG_TEXT = " ".join(
    f"Ship {n} left the harbour at {n % 12 + 1} with {n * 7} crates." for n in range(24)
)
# What a target had to lower for the first release's models.
FIRST_OPS = {
    *("embedding", "embedding_bag", "linear", "fused_moe", "rms_norm", "layer_norm", "activation"),
    *("add", "mul", "columns", "select_rows", "replace_rows", "regroup", "rotary_table"),
    *("apply_rotary_emb", "paged_attention", "mm_encoder_attention"),
    *("softplus", "causal_conv1d", "ssd_scan", "gated_delta"),
}


def is_verified(path):
    return Package.open(path).manifest["verification"]["verified"]


@slow
@pytest.mark.parametrize("kind", TYPES)
def test_f32_equals_transformers_in_every_way(kind, tmp_path):
    folder = write_checkpoint(kind, tmp_path / "model")
    check_model(build(folder, weights="f32", output=tmp_path / "out.pkg"), folder)


@pytest.mark.parametrize(
    "kind", [k if k == "gpt_oss" else pytest.param(k, marks=slow) for k in TYPES]
)
def test_int8_verifies_and_is_identical_in_every_way(kind, tmp_path):
    path = build(write_checkpoint(kind, tmp_path / "model"), output=tmp_path / "out.pkg")
    assert is_verified(path)
    results = five_ways(path, prompts_for(path))
    assert all(outputs == results["alone"] for outputs in results.values())
    nodes = Package.open(path).json("graphs/decoder.json")["nodes"]
    matrices = [node["arguments"].get(name) for node in nodes for name in ("up", "down")]
    matrices += [n["arguments"]["weight"] for n in nodes if n["op"] == "linear" and n["width"] > 8]
    assert {matrix["format"] for matrix in matrices if matrix} == {"int8"}


@slow
@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss", "deepseek_v3", "llama4_text"])
def test_int4_is_calibrated_and_verifies(kind, tmp_path):
    folder = write_checkpoint(kind, tmp_path / "model")
    assert is_verified(build(folder, weights="int4", output=tmp_path / "out.pkg"))


@slow
@pytest.mark.parametrize("kind", ["llama4_text", "ministral3"])
def test_queries_are_scaled_by_a_step_function_of_their_position(kind, tmp_path):
    folder = write_checkpoint(kind, tmp_path / "model")
    config = transformers.AutoConfig.from_pretrained(folder)
    if kind == "llama4_text":  # the first step is otherwise past any test's length
        config.floor_scale = 8
    else:
        config.rope_parameters["original_max_position_embeddings"] = 16
    config.save_pretrained(folder)
    check_model(build(folder, weights="f32", output=tmp_path / "out.pkg"), folder)


@slow
@pytest.mark.parametrize("name", BIASED_ENCODERS)
def test_an_encoder_with_a_window_or_a_bias_equals_transformers(name, tmp_path):
    folder = write_pooling_model(name, tmp_path / "model")
    path = build(folder, weights="f32", output=tmp_path / "out.pkg")
    assert "biased_encoder_attention" in Package.open(path).manifest["ops"]
    check_pooling_model(path, folder)


@slow
def test_gpt2s_own_weights(package):
    reference.assert_every_way_equals_transformers(package(GPT2), GPT2)
    assert is_verified(package(GPT2, "int8"))


@slow
@pytest.mark.parametrize(("source", "convert"), [(MPNET, None), (MODERNBERT, "embed")])
def test_an_encoders_own_weights_on_a_text_longer_than_a_window(source, convert, tmp_path):
    inputs = transformers.AutoTokenizer.from_pretrained(source)(LONG_TEXT, return_tensors="pt")
    assert 256 < inputs["input_ids"].shape[1] < 384
    model = transformers.AutoModel.from_pretrained(source, attn_implementation="eager")
    with torch.no_grad():
        expected = torch.nn.functional.normalize(model(**inputs).last_hidden_state.mean(dim=1))
    with LLM(build(source, weights="f32", convert=convert, output=tmp_path / "f32.pkg")) as llm:
        np.testing.assert_allclose(llm.embed([LONG_TEXT]), expected, atol=2e-5)
    assert is_verified(build(source, convert=convert, output=tmp_path / "int8.pkg"))


@slow
@pytest.mark.parametrize("kind", ["qwen3", "gpt2", "glm4_moe", "gpt_oss"])
def test_a_target_with_only_primitives_linear_and_attention_takes_a_model(
    kind, tmp_path, monkeypatch
):
    for name in LOWERINGS.keys() - {*PRIMITIVES, "linear", *ATTENTIONS}:
        monkeypatch.delitem(LOWERINGS, name)
    folder = write_checkpoint(kind, tmp_path / "model")
    package = Package.open(build(folder, weights="f32", output=tmp_path / "out.pkg"))
    assert package.manifest["verification"]["verified"]
    assert package.manifest["ops"]["embedding"] == "decomposed"


@slow
@pytest.mark.parametrize("kind", ["qwen3_next", "gpt_neox", "mixtral", "granitemoehybrid", "opt"])
def test_a_target_with_only_the_first_ops_refuses_only_what_needs_others(kind, tmp_path):
    graphs = capture_programs(Checkpoint(write_checkpoint(kind, tmp_path / "model")))
    backend = Backend("cpu", "f32", {}, Progress())
    backend.lowerings = backend.providers = dict.fromkeys(FIRST_OPS, "")
    backend.compiler.check = lambda _: None
    if kind == "opt":
        with pytest.raises(UnsupportedModelError, match="no lowering for the op to_float"):
            backend.prepare(graphs)
    else:
        backend.prepare(graphs)
        assert set(op_names(graphs["decoder"])) <= FIRST_OPS


@slow
@pytest.mark.parametrize(
    ("kind", "cached_columns"),
    [
        ("gemma4_text", 2 * 16 + 2 * 32),  # two of the four layers have keys, each in two heads
        ("deepseek_v3", 4 * 48),  # four have a latent of 32 and 8 rotated columns, padded to 48
    ],
)
def test_cpu_caches_shared_keys_once_and_a_latent_unexpanded(kind, cached_columns, tmp_path):
    graphs = capture_programs(Checkpoint(write_checkpoint(kind, tmp_path / "model")))
    backend = Backend("cpu", "f32", {}, Progress())
    backend.prepare(graphs)
    beyond = backend.compiler.cache_bytes_per_token(graphs) - 2 * cached_columns * 4
    assert beyond in (0, 4)  # a small block is padded to an odd number of cache lines


@slow
@pytest.mark.parametrize(("kind", "how"), [("llama4_text", "plain ops"), ("gpt_oss", "built in")])
def test_a_package_says_where_attention_is_plain_ops(kind, how, tmp_path):
    folder = write_checkpoint(kind, tmp_path / "model")
    path = build(folder, target="xpu", weights="f16", output=tmp_path / "out.pkg")
    assert Package.open(path).manifest["ops"]["biased_paged_attention"] == how
