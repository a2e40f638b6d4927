"""Whole packages against transformers, by the check route."""

import numpy as np
import pytest

from aotpack.builder import build
from aotpack.builder.conformance.model_checks import check_model
from aotpack.builder.conformance.pooling_checks import check_pooling_model
from aotpack.builder.errors import VerificationError
from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.errors import OptionError
from aotpack.runtime.package import Package
from aotpack.targets.tpu.build.lowerings import LOWERINGS
from aotpack.targets.tpu.run import chips
from support import reference
from support.checkpoints import TEXT_MODELS, write_text_model
from support.pictures import noise, user
from support.reference import SMOLLM
from support.tpu_buckets import refused_buckets
from support.vision_checkpoints import VISION_MODELS


def random_ids(count):
    return np.random.default_rng(0).integers(3, 400, count).tolist()


def test_f32_equals_transformers_in_every_way(v5e_package, checkpoint):
    check_model(v5e_package, checkpoint("qwen2"), device="cpu")


@pytest.mark.slow
def test_more_rows_of_logits_than_a_bucket_returns(v5e_package, checkpoint):
    ids = random_ids(150)
    with LLM(v5e_package, device="cpu") as llm:
        logits = llm.logits(ids)
    np.testing.assert_allclose(logits, reference.logits(checkpoint("qwen2"), ids), atol=2e-4)


@pytest.mark.parametrize(
    ("name", "shards"),
    [
        ("qwen3", 4),
        *(
            pytest.param(name, shards, marks=pytest.mark.slow)
            for name in TEXT_MODELS
            for shards in (1, 4)
            if (name, shards) != ("qwen3", 4)
        ),
    ],
)
def test_each_family_equals_transformers(name, shards, checkpoint, check_route_only, tmp_path):
    source, ids = checkpoint(name), random_ids(70)
    options = {"tensor_parallel_size": shards, "token_buckets": "512"}
    path = tmp_path / "model.pkg"
    build(source, target="tpu", weights="f32", output=path, target_options=options, verify=False)
    with LLM(path, device="cpu", max_num_batched_tokens=23) as llm:
        assert len(set(llm._frontend.engine.executor.devices)) == shards
        np.testing.assert_allclose(llm.logits(ids), reference.logits(source, ids), atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shards"), [("qwen3_vl_moe", 1), *((name, 4) for name in VISION_MODELS)]
)
def test_images_equal_transformers(name, shards, checkpoint, check_route_only, tmp_path):
    source, path = checkpoint(name), tmp_path / "model.pkg"
    options = {"tensor_parallel_size": shards, "token_buckets": "512"}
    options["encoder_buckets"] = "256,1024" if shards > 1 else "256"
    build(source, target="tpu", weights="f32", output=path, target_options=options, verify=False)
    messages = user("Two:", noise(64, 160), "and", noise(170, 100), "of other sizes.")
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
    with LLM(path, device="cpu", max_num_batched_tokens=19) as llm:
        (result,) = llm.chat(messages, params)
    ids, inputs = reference.processed(source, messages)
    tokens, logprobs = reference.greedy(source, ids, params.max_tokens, **inputs)
    assert result.token_ids == tokens
    np.testing.assert_allclose(result.logprobs, logprobs, atol=2e-4)


@pytest.mark.slow
def test_four_shards_equal_transformers_in_every_way(tpu_package, checkpoint):
    path = tpu_package("llama", tensor_parallel_size=4, token_buckets="16")
    check_model(path, checkpoint("llama"), device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "weights"),
    [("llama", "bf16"), (SMOLLM, "int8"), *((n, "int8") for n in VISION_MODELS)],
)
@pytest.mark.libtpu
def test_builds_and_verifies_with_the_default_options(name, weights, package):
    built = Package.open(package(name, weights, "tpu"))
    record = built.manifest["verification"]
    assert not refused_buckets(built)
    assert record["verified"] and ("image" in record) == (name in VISION_MODELS)


@pytest.mark.slow
def test_int8_equals_transformers_in_every_way(sharded_v6e_package, checkpoint):
    check_model(sharded_v6e_package, checkpoint("qwen3"), device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shards"), [("llama", 1), ("qwen3_moe", 4)])
def test_int4_equals_transformers_in_every_way(name, shards, tpu_package, checkpoint):
    path = tpu_package(name, "int4", tensor_parallel_size=shards)
    check_model(path, checkpoint(name), device="cpu")


@pytest.mark.slow
def test_wide_heads_in_cache_groups_equal_transformers_in_every_way(check_route_only, tmp_path):
    source = write_text_model("gemma3", tmp_path / "model", head_dim=256)
    path, options = tmp_path / "model.pkg", {"token_buckets": "512"}
    build(source, target="tpu", output=path, target_options=options)
    assert Package.open(path).manifest["ops"]["paged_attention"] == "built in"
    check_model(path, source, device="cpu")


@pytest.mark.slow
def test_an_encoder_and_its_head_equal_transformers_in_every_way(tpu_package, checkpoint):
    path = tpu_package("xlm_roberta_embedder", "int8", tensor_parallel_size=4)
    check_pooling_model(path, checkpoint("xlm_roberta_embedder"), device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prompted_encoder", "prompted_decoder"])
def test_a_prompt_is_left_out_as_on_the_cpu(name, tpu_package, package, check_route_only):
    texts = ["the cat sat", "Rain fell on the roof."]
    with LLM(tpu_package(name), device="cpu") as llm, LLM(package(name)) as on_cpu:
        np.testing.assert_allclose(llm.embed(texts), on_cpu.embed(texts), atol=2e-5)


@pytest.mark.slow
def test_a_decoder_embeds_as_transformers_does(tpu_package, checkpoint, check_route_only):
    check_pooling_model(tpu_package("qwen3_embedder"), checkpoint("qwen3_embedder"), device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shards", "tokens"), [("mamba2", 1, 1024), ("mamba2", 4, 1024), ("qwen3_next", 2, 512)]
)
def test_a_recurrent_model_equals_transformers_in_every_way(
    name, shards, tokens, tpu_package, checkpoint, check_route_only
):
    """Its verification wants more rows of logits than a bucket returns, and so repeats steps."""
    path = tpu_package(name, tensor_parallel_size=shards, token_buckets=str(tokens))
    check_model(path, checkpoint(name), device="cpu")
    with pytest.raises(OptionError, match="--max-num-seqs 65 is above the package's 64"):
        LLM(path, device="cpu", max_num_seqs=65, max_num_batched_tokens=16, max_model_len=16)


def test_a_corrupt_lowering_fails_verification(checkpoint, check_route_only, monkeypatch, tmp_path):
    monkeypatch.setitem(LOWERINGS, "apply_rotary_emb", lambda c, x, table, head_dim: x)
    path, options = tmp_path / "model.pkg", {"token_buckets": "512"}
    with pytest.raises(VerificationError, match="variant v5e:1x1"):
        build(checkpoint("qwen2"), target="tpu", output=path, target_options=options)
    assert not path.exists()


@pytest.mark.device
@pytest.mark.parametrize("shards", [1, 4])
@pytest.mark.libtpu
def test_a_tpu_equals_transformers_in_every_way(shards, tpu_package, checkpoint, caplog):
    attached = chips.attached_chips()
    if len(attached) < shards or attached[0] not in ("v5e", "v6e"):
        pytest.skip(f"needs {shards} of v5e or v6e")
    topology = attached[0] + {1: ":1x1", 4: ":2x2", 8: ":2x4"}[len(attached)]
    path = tpu_package("qwen2", topology=topology, tensor_parallel_size=shards, token_buckets="16")
    assert Package.open(path).manifest["verification"]["variants"][0]["status"] == "executed"
    check_model(path, checkpoint("qwen2"))
    assert "Recompiling" not in caplog.text
