"""Speculation changes no answer. The tiny model repeats itself, so drafts both hit and miss."""

import json
from collections import Counter

import numpy as np
import pytest

from aotpack.runtime import LLM, OptionError, SamplingParams, StructuredOutputsParams
from aotpack.runtime.engine.ngram_proposer import NgramProposer
from aotpack.runtime.package import Package
from aotpack.runtime.params.speculative import NgramConfig, parse_speculative_config
from aotpack.targets.cpu.run.executor import CpuExecutor
from support.server import serving

NGRAM = {"method": "ngram", "prompt_lookup_min": 1}
PROMPTS = [[40, 41, 42] * 7, [*range(50, 70), 50], [9]]
FEW_TOKENS = {40: 30, 41: 29, 42: 28}
CASES = {
    "greedy": {"temperature": 0},
    "sampled": {"seed": 1, "n": 2, "top_p": 0.9, "logit_bias": FEW_TOKENS},
    "penalties": {
        "seed": 2,
        "logit_bias": FEW_TOKENS,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.2,
        "presence_penalty": 0.5,
    },
    "logprobs": {"seed": 3, "logit_bias": FEW_TOKENS, "logprobs": 2, "prompt_logprobs": 1},
    "stop id": {"seed": 4, "logit_bias": FEW_TOKENS, "stop_token_ids": [42], "min_tokens": 20},
    "stop text": {"seed": 5, "logit_bias": FEW_TOKENS, "stop": "IJI", "min_tokens": 9},
    "grammar": {"seed": 6, "structured_outputs": StructuredOutputsParams(regex="(1,[23];){9}")},
}


@pytest.fixture(scope="module")
def plain(tiny_package):
    with LLM(tiny_package, threads=1) as llm:
        yield llm


def answers(llm, prompts, **params):
    results = llm.generate(prompts, SamplingParams(max_tokens=50, ignore_eos=True, **params))
    return [(each.outputs, each.prompt_logprobs, each.prompt_top_logprobs) for each in results]


@pytest.mark.parametrize("case", CASES)
def test_the_answer_is_the_same_in_fewer_steps(case, plain, tiny_package):
    before = plain.stats()
    expected = answers(plain, PROMPTS, **CASES[case])
    with LLM(tiny_package, threads=1, speculative_config=NGRAM) as llm:
        assert answers(llm, PROMPTS, **CASES[case]) == expected
        stats = llm.stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    assert stats.generation_tokens == plain.stats().generation_tokens - before.generation_tokens
    assert stats.steps <= plain.stats().steps - before.steps
    assert not plain.stats().drafts


def test_it_holds_when_tokens_and_blocks_are_short(plain, tiny_package):
    memory = 6 * plain._frontend.engine.executor.block_bytes
    options = {"kv_cache_memory": memory, "max_num_batched_tokens": 5}
    with LLM(tiny_package, threads=1, speculative_config=NGRAM, **options) as llm:
        params = CASES["sampled"]
        assert answers(llm, PROMPTS, **params) == answers(plain, PROMPTS, **params)
        assert llm.stats().preemptions and llm.stats().accepted_tokens


def test_the_prefix_cache_keeps_no_rejected_draft(plain, tiny_package):
    with LLM(tiny_package, threads=1, speculative_config=NGRAM) as llm:
        for seed in range(8):
            params = SamplingParams(seed=seed, max_tokens=60, logit_bias=FEW_TOKENS)
            longer = PROMPTS[0] + llm.generate(PROMPTS[0], params)[0].token_ids
            probe = SamplingParams(temperature=0, max_tokens=1, logprobs=3)
            (result,) = llm.generate(longer, probe)
            assert result.num_cached_tokens == 80
            assert result.outputs == plain.generate(longer, probe)[0].outputs


def test_sampling_keeps_the_models_distribution(plain, tiny_package):
    """Pearson's test on answers of four tokens, against their exact probabilities."""
    prompt, tokens, draws = [40, 41, 40, 40, 41, 41, 40], [40, 41], 2000
    expected = {(): 1.0}
    for _ in range(4):
        earlier, expected = expected, {}
        for answer, probability in earlier.items():
            weights = np.exp(plain.logits([*prompt, *answer])[-1, tokens] / 2)
            for token, share in zip(tokens, weights / weights.sum(), strict=True):
                expected[*answer, token] = probability * share
    params = SamplingParams(
        n=draws, seed=0, temperature=2, max_tokens=4, logit_bias=dict.fromkeys(tokens, 100)
    )
    with LLM(tiny_package, threads=1, speculative_config=NGRAM, max_num_seqs=4) as llm:
        counts = Counter(tuple(o.token_ids) for o in llm.generate(prompt, params)[0].outputs)
        assert draws / 4 < llm.stats().accepted_tokens < llm.stats().draft_tokens - draws / 4
    assert counts.keys() <= expected.keys()
    misfit = sum((counts[key] - draws * p) ** 2 / (draws * p) for key, p in expected.items())
    assert misfit < 37.7  # the 99.9th percentile, with 15 degrees of freedom


def test_no_draft_crosses_the_length_at_which_longrope_switches(package):
    path, params = package("phi3"), {"seed": 0, "n": 4, "logit_bias": {40: 30, 41: 27}}
    threshold = Package.open(path).manifest["model"]["long_context_after"]
    prompts = [[40] * (threshold - short) for short in range(1, 12)]
    with LLM(path, threads=1) as llm, LLM(path, threads=1, speculative_config=NGRAM) as guessing:
        expected = answers(llm, prompts, logprobs=0, **params)
        assert answers(guessing, prompts, logprobs=0, **params) == expected
        assert guessing.stats().accepted_tokens


@pytest.mark.parametrize("name", ["qwen3_next", "mamba2", "gemma3"])
@pytest.mark.parametrize("budget", [5, 512])
def test_state_and_windows_go_back_to_before_a_rejected_draft(name, budget, package):
    params = CASES["sampled"] | {"logprobs": 0}
    with LLM(package(name), threads=1) as llm:
        expected, steps = answers(llm, PROMPTS, **params), llm.stats().steps
    options = {"speculative_config": NGRAM, "max_num_batched_tokens": budget}
    with LLM(package(name), threads=1, **options) as llm:
        assert answers(llm, PROMPTS, **params) == expected
        assert 0 < llm.stats().accepted_tokens < llm.stats().draft_tokens
        assert budget == 5 or llm.stats().steps < steps


def test_a_target_that_cannot_copy_state_neither_speculates_nor_caches(package, monkeypatch):
    monkeypatch.delattr(CpuExecutor, "can_copy_state")
    with LLM(package("qwen3_next"), threads=1, speculative_config=NGRAM) as llm:
        first, second = (answers(llm, [PROMPTS[0] * 4], **CASES["sampled"]) for _ in range(2))
        stats = llm.stats()
    assert first == second and (stats.drafts, stats.prefix_cache_hits) == (0, 0)


@pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
def test_the_server_streams_accepted_drafts_and_counts_them(plain, tiny_package):
    fields = {"seed": 0, "max_tokens": 50, "logit_bias": FEW_TOKENS}
    with serving(tiny_package, "--threads", 1, "--speculative-config", json.dumps(NGRAM)) as server:
        chunks = list(server.client.completions.create(model="", prompt="a", stream=True, **fields))
        drafts, tokens, accepted, by_position = (
            server.metric(f"vllm:spec_decode_num_{name}_total")
            for name in ("drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos")
        )
    (expected,) = plain.generate("a", SamplingParams(**fields))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    assert 0 < drafts < tokens and 0 < accepted == by_position == 50 - len(chunks)


def test_the_longest_match_wins_and_then_the_latest():
    def draft(ids, room=2):
        return NgramProposer(NgramConfig(7, 2, 4)).propose(ids, room, requests=1)

    assert draft([1, 2, 3, 7, 8, 2, 3, 5, 6, 1, 2, 3]) == [7, 8]
    assert draft([2, 3, 7, 8, 2, 3, 5, 6, 2, 3]) == [5, 6]
    assert draft([4, 4, 4]) == [4, 4] and draft([4, 4, 4], room=1) == [4]
    assert draft([1, 2, 3, 2]) == draft([1]) == []


def test_drafts_stop_while_they_miss_and_come_back_when_they_would_hit():
    def lengths(tokens, requests):
        drafter = NgramProposer(NgramConfig())
        return [len(drafter.propose(tokens[:end], 99, requests)) for end in range(1, len(tokens))]

    misleading = [token for other in range(3, 103) for token in (1, 2, other)]
    alone, in_a_batch = (lengths(misleading + [1] * 40, requests) for requests in (1, 16))
    assert any(alone[:9]) and not any(alone[60:300]) and alone[-1] == 7
    assert not any(in_a_batch[:300]) and 0 < in_a_batch[-1] < 7


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "eagle"}, "ngram"),
        ("ngram", "ngram"),
        ({"method": "ngram", "model": "a"}, "no model"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2}, "above"),
        ({"method": "draft_model"}, 'needs "model"'),
        ({"method": "draft_model", "model": 3}, "model must be a path"),
        ({"method": "draft_model", "model": "a", "sha256": ""}, "sha256 must be 64"),
        ({"method": "draft_model", "model": "a", "prompt_lookup_min": 1}, "no prompt_lookup_min"),
    ],
)
def test_a_bad_setting_is_named(config, message):
    with pytest.raises(OptionError, match=message):
        parse_speculative_config(config)
