"""Recurrent models resume from a copy of their state, on each accelerator's check route."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from aotpack.builder import build
from aotpack.builder.conformance.op_checks import CompiledCases
from aotpack.builder.verify.tolerance import ERROR_LIMITS
from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.engine.caches.recurrent import TEMPLATE_TAIL
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import find_target, open_executor, resolve
from support import reference
from support.no_libtpu import without_libtpu
from support.pictures import noise, user

FIXTURES = Path(__file__).parents[1] / "fixtures"
WIDEST = {"xpu": "f32", "cuda": "f16", "tpu": "f32"}
TOLERANCES = {"xpu": 2e-4, "cuda": ERROR_LIMITS["float16"], "tpu": 2e-4}
TPU_OPTIONS = {"token_buckets": "512", "encoder_buckets": "256"}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
NGRAM = {"method": "ngram", "prompt_lookup_min": 1}
LONG_TEXT = "The cat sat on the mat, and rain fell on the roof. " * 8


@pytest.fixture(scope="module", params=["xpu", "cuda", "tpu", "tpu on 2 chips"])
def built(request, package, checkpoint, tmp_path_factory):
    """The target, and its package of a recurrent model that takes pictures."""
    target, _, sharded = request.param.partition(" ")
    if target != "tpu":
        return target, package("qwen3_5", WIDEST[target], target)
    path = tmp_path_factory.mktemp("snapshots") / "model.pkg"
    options = TPU_OPTIONS | {"tensor_parallel_size": 2 if sharded else 1}
    with without_libtpu():
        settings = {"weights": "f32", "target_options": options, "verify": False}
        return target, build(checkpoint("qwen3_5"), target=target, output=path, **settings)


def next_turn(messages, answer):
    return [*messages, {"role": "assistant", "content": answer.text}, *user("And then?")]


def assert_resumed(llm, first, second):
    """From the last whole block of the first prompt, but for the opening of its answer."""
    size, length = llm._frontend.engine.executor.block_size, len(first.prompt_token_ids)
    assert second.num_cached_tokens >= (length - TEMPLATE_TAIL) // size * size > length / 2


@pytest.mark.slow
def test_a_second_turn_resumes_from_the_first(built, checkpoint):
    (target, path), source = built, checkpoint("qwen3_5")
    messages = user("Before", noise(112, 56), LONG_TEXT)
    with LLM(path, device="cpu") as llm:
        (first,) = llm.chat(messages, GREEDY)
        messages = next_turn(messages, first)
        (second,) = llm.chat(messages, GREEDY)
        assert llm.stats().encoded_images == 1
        assert_resumed(llm, first, second)
    ids, inputs = reference.processed(source, messages)
    tokens, logprobs = reference.greedy(source, ids, GREEDY.max_tokens, **inputs)
    assert (second.prompt_token_ids, second.token_ids) == (ids, tokens)
    np.testing.assert_allclose(second.logprobs, logprobs, atol=TOLERANCES[target])
    assert resolve(find_target(target).describer, target)(Package.open(path)).can_copy_state


@pytest.mark.slow
def test_rejected_drafts_leave_no_trace_in_the_state(built):
    target, path = built
    messages = user("Before", noise(112, 56), LONG_TEXT)
    params = SamplingParams(temperature=0, max_tokens=48, ignore_eos=True, logprobs=0)
    with LLM(path, device="cpu") as llm:
        (expected,) = llm.chat(messages, params)
    with LLM(path, device="cpu", speculative_config=NGRAM) as llm:
        (result,) = llm.chat(messages, params)
        stats = llm.stats()
    assert stats.draft_tokens > sum(stats.accepted_tokens_per_pos)
    assert result.token_ids == expected.token_ids
    np.testing.assert_allclose(result.logprobs, expected.logprobs, atol=TOLERANCES[target])


@pytest.mark.parametrize("target", ["xpu", "cuda"])
def test_a_released_package_resumes_from_a_snapshot(target):
    path = FIXTURES / f"format-1-{target}-vision-recurrent.pkg"
    messages = json.loads(path.with_suffix(".json").read_text())["messages"]
    messages[0]["content"].append({"type": "text", "text": LONG_TEXT})
    with LLM(path, device="cpu", kv_cache_memory="16M") as llm:
        (first,) = llm.chat(messages, GREEDY)
        (resumed,) = llm.chat(next_turn(messages, first), GREEDY)
        assert_resumed(llm, first, resumed)
    with LLM(path, device="cpu", kv_cache_memory="16M", enable_prefix_caching=False) as llm:
        (cold,) = llm.chat(next_turn(messages, first), GREEDY)
    assert resumed.token_ids == cold.token_ids
    np.testing.assert_allclose(resumed.logprobs, cold.logprobs, atol=TOLERANCES[target])


@pytest.mark.parametrize(("name", "shards"), [("convolution", 2), ("ssd_scan", 1), ("ssd_scan", 2)])
def test_tpu_copies_a_slot_in_place_on_every_chip(name, shards, tmp_path):
    options = TPU_OPTIONS | {"tensor_parallel_size": shards}
    with without_libtpu():
        path = tmp_path / "case.pkg"
        cases = CompiledCases([name], path, target="tpu", weights="f32", target_options=options)
    with closing(open_executor(cases.package, EngineOptions(device="cpu").for_executor())) as tpu:
        tpu.allocate_state(tpu.max_slots)
        tables, slots = tpu._states[name], np.arange(tpu.max_slots, dtype=np.float32)
        tables[:] = [x + slots.reshape(-1, *[1] * (x.ndim - 1)) for x in tables]

        def addresses():
            return [s.data.unsafe_buffer_pointer() for x in tables for s in x.addressable_shards]

        before = addresses()
        tpu.copy_state(63, 1)
        assert addresses() == before and len(before) == shards * len(tables)
        slots[1] = 63
        for shard in (shard for table in tables for shard in table.addressable_shards):
            assert (slots == np.asarray(shard.data).T).all()
