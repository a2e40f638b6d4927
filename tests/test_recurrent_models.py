"""Whole packages with recurrent layers against transformers."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from aotpack.builder import UnsupportedModelError, VerificationError, build
from aotpack.builder.conformance.model_checks import NEW_TOKENS, check_model, five_ways, prompts_for
from aotpack.builder.verify import reference as references
from aotpack.runtime import LLM
from aotpack.runtime.package import Package
from aotpack.targets.cpu.build.emitter import Emitter
from aotpack.targets.cpu.build.lowerings import LOWERINGS
from support import reference
from support.checkpoints import write_text_model
from support.pictures import noise, user
from support.pooling_checkpoints import edit_json
from support.reference import VISION_PARAMS, assert_chat_equals_transformers

slow = pytest.mark.slow
MOE = pytest.param("qwen3_5_moe", marks=slow)
TEXT_ONLY_MOE = pytest.param("qwen3_5_moe_text", marks=slow)


@pytest.mark.parametrize(
    "name", ["mamba2", "qwen3_next", "qwen3_5", MOE, "qwen3_5_text", TEXT_ONLY_MOE]
)
def test_f32_equals_transformers_in_every_way(name, checkpoint, package):
    ways = reference.assert_every_way_equals_transformers(package(name), checkpoint(name))
    assert ways == ["alone", "batched", "cached", "chunked", "preempted"]


@pytest.mark.parametrize("name", ["qwen3_next", pytest.param("mamba2", marks=slow)])
def test_int8_gives_identical_logits_in_every_way(name, package):
    results = five_ways(package(name, "int8"), prompts_for(package(name, "int8")))
    for way, outputs in results.items():
        assert outputs == results["alone"], way


@slow
def test_int8_passes_the_conformance_suite(checkpoint, package):
    check_model(package("qwen3_next", "int8"), checkpoint("qwen3_next"))


@pytest.mark.parametrize("name", ["qwen3_5", MOE])
def test_images_equal_transformers_wherever_they_are_cut(name, checkpoint, package):
    conversations = [
        user("Before", noise(112, 56), "and after."),
        user("Two:", noise(64, 160), "and", noise(170, 100), "of other sizes."),
    ]
    results = []
    for budget in (1, 5, 512):
        with LLM(package(name), max_num_batched_tokens=budget) as llm:
            results.append(llm.chat(conversations, VISION_PARAMS))
    assert results[0] == results[1] == results[2]
    for result, messages in zip(results[0], conversations, strict=True):
        assert_chat_equals_transformers(result, checkpoint(name), messages)


@pytest.mark.parametrize("weights", ["f32", pytest.param("int8", marks=slow)])
def test_a_second_turn_resumes_with_a_cold_runs_logits(weights, checkpoint, package):
    path, first = package("qwen3_5", weights), user(noise(448, 448), "What is in this picture?")
    params = replace(VISION_PARAMS, logprobs=20)
    with LLM(path) as llm:
        (opening,) = llm.chat(first, params)
        second = [*first, {"role": "assistant", "content": opening.text}, *user("And its colour?")]
        (warm,) = llm.chat(second, params)
        assert llm.stats().encoded_images == 1
    assert warm.num_cached_tokens > 0.9 * len(opening.prompt_token_ids)
    for is_caching in (True, False):
        with LLM(path, enable_prefix_caching=is_caching) as llm:
            assert llm.chat(second, params)[0].outputs == warm.outputs
    if weights == "f32":
        assert_chat_equals_transformers(warm, checkpoint("qwen3_5"), second)


@pytest.mark.parametrize("weights", ["f32", "int8"])
def test_blocks_pass_between_snapshots_and_pages_and_change_no_answer(weights, package):
    path, random = package("qwen3_next", weights), np.random.default_rng(0)
    settings = Package.open(path).manifest["target_settings"]
    memory = 4 * settings["state_bytes"] + 16 * settings["block_bytes"]
    texts = [random.integers(400, size=size).tolist() for size in (70, 101, 55, 90)]
    prompts = [text + extra for text in texts * 2 for extra in ([], [7, 8, 9])]
    with LLM(path, enable_prefix_caching=False) as llm:
        expected = llm.generate(prompts, VISION_PARAMS)
    with LLM(path, kv_cache_memory=memory, max_num_seqs=1) as llm:
        results = llm.generate(prompts, VISION_PARAMS)
    assert [result.outputs for result in results] == [result.outputs for result in expected]
    assert [bool(result.num_cached_tokens) for result in results] == [False, True] * 8


@slow
def test_the_text_half_of_a_vision_model_builds_alone(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_5"), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    tied = text | {"tie_word_embeddings": True}
    edit_json(folder / "config.json", architectures=["Qwen3_5ForCausalLM"], text_config=tied)
    (folder / "preprocessor_config.json").unlink()
    ids = list(range(100, 140))
    with LLM(build(folder, weights="f32", output=tmp_path / "out.pkg")) as llm:
        expected = reference.logits(checkpoint("qwen3_5"), ids)
        np.testing.assert_allclose(llm.logits(ids), expected, atol=1e-4)


def test_shuffled_projections_become_one_rounded_product(package):
    nodes = Package.open(package("qwen3_next", "int8")).json("graphs/decoder.json")["nodes"]
    first = next(node for node in nodes if node["op"] == "linear")["arguments"]["weight"]
    queries_and_keys, values_and_gates, beta_and_decay = 2 * 2 * 20, 2 * 4 * 36, 2 * 4
    assert first["shape"] == [queries_and_keys + values_and_gates + beta_and_decay, 72]
    assert first["format"] == "int8"


@slow
def test_one_group_biases_and_limited_steps_verify_a_layer_at_a_time(tmp_path, monkeypatch):
    changes = {"n_groups": 1, "use_bias": True, "time_step_limit": (0.1, 0.4), "conv_kernel": 2}
    folder = write_text_model("mamba2", tmp_path / "model", **changes)
    monkeypatch.setattr(references, "usable_memory", lambda: 0)
    path = build(folder, weights="f32", output=tmp_path / "out.pkg")
    ids = list(range(100, 100 + NEW_TOKENS))
    with LLM(path) as llm:
        np.testing.assert_allclose(llm.logits(ids), reference.logits(folder, ids), atol=1e-4)


@slow
def test_state_that_two_layers_share_fails_the_build(checkpoint, tmp_path, monkeypatch):
    reserve = Emitter.reserve_state
    monkeypatch.setattr(Emitter, "reserve_state", lambda c, size: 0 * reserve(c, size))
    with pytest.raises(VerificationError, match="verification failed"):
        build(checkpoint("qwen3_next"), output=tmp_path / "out.pkg")


def test_a_target_without_the_ops_refuses_by_name(checkpoint, tmp_path, monkeypatch):
    monkeypatch.delitem(LOWERINGS, "ssd_scan")
    with pytest.raises(UnsupportedModelError, match="no lowering for the op ssd_scan"):
        build(checkpoint("mamba2"), output=tmp_path / "out.pkg")
