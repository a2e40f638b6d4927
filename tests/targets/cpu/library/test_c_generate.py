"""Generating and embedding from C, against the Python runtime."""

import ctypes
import random
from pathlib import Path

import numpy as np
import pytest

from aotpack.builder import build
from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.engine.sampler import _seed as hashed_seed
from aotpack.runtime.package import Package
from aotpack.targets.cpu.run.libraries import host_platform, missing_features
from support.c_library import LibraryError, Model, ReleasedSampling
from support.chat_packages import remade
from support.packages import altered

TEXT = "It's raining in Spain: 12 élèves <|im_end|> 中文"


def some_ids(count, seed=0):
    return np.random.default_rng(seed).integers(10, 400, count).tolist()


def expected(llm, prompt, max_tokens=20, ignore_eos=True, **more):
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=ignore_eos, **more)
    return llm.generate([prompt], params)[0].outputs[0]


def greedy(model, prompt, max_tokens=20, **more):
    return model.generate(prompt, max_tokens=max_tokens, ignore_eos=True, **more)


@pytest.fixture(scope="module")
def llm(tiny_package):
    with LLM(tiny_package, threads=1) as llm:
        yield llm


@pytest.fixture
def model(tiny_package, unpacked):
    with Model(unpacked(tiny_package)) as model:
        yield model


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("qwen3", "int8"),
        ("qwen3", "int4"),
        ("qwen3_moe", "f32"),
        ("gemma3", "f32"),
        ("qwen3_vl", "f32"),
        ("smolvlm", "f32"),
    ],
)
def test_greedy_tokens_and_text_are_pythons(package, unpacked, name, weights):
    path = package(name, weights)
    with LLM(path, threads=1) as llm, Model(unpacked(path), threads=3) as model:
        for prompt in (TEXT, [5], some_ids(256), some_ids(300, 1)):
            ours, theirs = greedy(model, prompt), expected(llm, prompt)
            assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, "length")
            assert ours.text == theirs.text


def test_a_model_whose_images_attend_both_ways_takes_text(package, unpacked):
    path = package("gemma3_vision")
    image_token = Package.open(path).manifest["model"]["vision"]["token_id"]
    prompt = [token for token in some_ids(300) if token != image_token]
    with LLM(path, threads=1) as llm, Model(unpacked(path)) as model:
        assert greedy(model, prompt).token_ids == expected(llm, prompt).token_ids


@pytest.mark.skipif(host_platform() != "linux-x86_64", reason="the fixture holds x86 code")
def test_the_first_releases_library_refuses_cache_groups(package, unpacked):
    old = unpacked(Path(__file__).parents[3] / "fixtures" / "format-1-cpu-recurrent.pkg")
    with pytest.raises(LibraryError, match="cannot make the model's input block_table_1"):
        Model(unpacked(package("gemma3")), library=old / "libaotpack.so")


@pytest.mark.slow
def test_a_real_model_answers_as_in_python(smollm_package, unpacked):
    prompt = "<|im_start|>user\nSay thanks in Chinese.<|im_end|>\n<|im_start|>assistant\n"
    with LLM(smollm_package) as llm, Model(unpacked(smollm_package)) as model:
        ours, theirs = model.generate(prompt, max_tokens=60), expected(llm, prompt, 60, False)
    assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)
    assert ours.finish_reason == theirs.finish_reason


def test_the_fastest_variant_is_the_default_and_each_can_be_forced(tiny_package, unpacked, model):
    usable = [
        name for name, lack in missing_features(Package.open(tiny_package)).items() if not lack
    ]
    assert model.info.variant.decode() == usable[0]
    for name in usable:
        with (
            LLM(tiny_package, device=name, threads=1) as llm,
            Model(unpacked(tiny_package), variant=name.encode()) as forced,
        ):
            assert forced.info.variant.decode() == name
            assert greedy(forced, TEXT).token_ids == expected(llm, TEXT).token_ids


def test_the_cache_serves_a_common_prefix_until_it_is_reset(llm, model):
    first = some_ids(37)
    second = first + greedy(model, first).token_ids + [7, 8]
    for prompt, cached in [(second, 56), (second, 58), ([*second[:21], 9, 9], 21), ([3, 4], 0)]:
        answer = greedy(model, prompt)
        assert (answer.token_ids, answer.cached_tokens) == (expected(llm, prompt).token_ids, cached)
    model.reset()
    again = greedy(model, [3, 4])
    assert (again.token_ids, again.cached_tokens) == (answer.token_ids, 0)


@pytest.mark.slow
def test_an_int8_cache_may_be_cut_inside_a_block(checkpoint, unpacked, tmp_path):
    options, ids = {"kv_cache_dtype": "int8"}, some_ids(60)
    path = build(checkpoint("qwen3"), target_options=options, output=tmp_path / "m.pkg")
    with LLM(path, threads=1) as llm, Model(unpacked(path)) as model:
        for prompt in (ids, [*ids[:41], 9], [*ids[:22], 9], [*ids[:3], 9]):
            assert greedy(model, prompt).token_ids == expected(llm, prompt).token_ids


def test_longrope_changes_its_frequencies_where_python_does(package, unpacked):
    path, ids = package("phi3"), some_ids(70)  # the change comes after 48 tokens
    with LLM(path, threads=1) as llm, Model(unpacked(path)) as model:
        for length, cached in [(10, 0), (40, 10), (70, 40), (49, 48), (48, 0), (20, 0)]:
            answer = greedy(model, ids[:length])
            assert answer.token_ids == expected(llm, ids[:length]).token_ids
            assert answer.cached_tokens == cached


@pytest.mark.parametrize("name", ["mamba2", "qwen3_next", "qwen3_5"])
def test_recurrent_state_is_continued_but_never_rewound(package, unpacked, name):
    path, first = package(name), some_ids(270)
    with LLM(path, threads=1) as llm, Model(unpacked(path)) as model:
        second = first + greedy(model, first).token_ids + [7, 8]
        for prompt, cached in [(second, 289), (second, 0), ([*second[:21], 9], 0), ([3], 0)]:
            answer = greedy(model, prompt)
            assert answer.token_ids == expected(llm, prompt).token_ids
            assert answer.cached_tokens == cached


def test_a_sentencepiece_answer_loses_its_first_space_only_after_a_special_token(package, unpacked):
    path = package("phi3")
    with LLM(path, threads=1) as llm, Model(unpacked(path)) as model:
        for prompt in (TEXT, *([id, last] for id in range(300, 330) for last in (1, 301))):
            assert greedy(model, prompt, 3).text == expected(llm, prompt, 3).text


def test_an_end_token_stops_it_and_has_no_text(tiny_package, llm, unpacked, tmp_path):
    ids = expected(llm, TEXT).token_ids
    ends = {"end_token_ids": [474, ids[6]]}
    path = altered(tiny_package, tmp_path / "m.pkg", lambda m: m["model"].update(ends))
    with LLM(path, threads=1) as llm, Model(unpacked(path)) as model:
        ours, theirs = model.generate(TEXT), expected(llm, TEXT, None, False)
        assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)
        assert ours.finish_reason == "stop"
        assert greedy(model, TEXT).token_ids == ids


def test_the_context_bounds_the_prompt_and_the_answer(tiny_package, unpacked):
    with Model(unpacked(tiny_package), max_model_len=33) as model:
        answer = model.generate(some_ids(30), ignore_eos=True)
        assert (len(answer.token_ids), answer.finish_reason) == (3, "length")
        with pytest.raises(LibraryError, match=r"TOO_LONG: .* 33 tokens, and there is room for 32"):
            model.generate(some_ids(33))


def test_cancelling_stops_at_once_and_keeps_the_cache(llm, model):
    prompt, seen = some_ids(9), []

    def cancels(answer):
        seen.append(answer.token_ids[-1])
        return len(seen) == 4

    with pytest.raises(LibraryError, match="CANCELLED"):
        model.generate(prompt, cancels, ignore_eos=True)
    rest = greedy(model, prompt + seen, 16)
    assert (seen + rest.token_ids, rest.cached_tokens) == (expected(llm, prompt).token_ids, 12)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_next"])
def test_a_long_prompt_may_be_given_in_growing_prefixes(package, unpacked, name):
    ids = some_ids(90)
    with Model(unpacked(package(name))) as model:
        whole = greedy(model, ids).token_ids
        model.reset()
        assert [greedy(model, ids[:end], 1).cached_tokens for end in (30, 60)] == [0, 30]
        answer = greedy(model, ids)
    assert (answer.token_ids, answer.cached_tokens) == (whole, 60)


@pytest.mark.parametrize("limits", [{}, {"top_k": 6}, {"top_p": 0.3}, {"min_p": 0.4}])
def test_seeded_draws_are_pythons(llm, model, limits):
    settings = {"max_tokens": 20, "ignore_eos": True, "temperature": 0.8, **limits}
    answers = [model.generate(TEXT, seed=hashed_seed(n, 0), **settings).token_ids for n in (1, 2)]
    theirs = llm.generate([TEXT] * 2, [SamplingParams(seed=n, **settings) for n in (1, 2)])
    assert answers == [result.token_ids for result in theirs]
    assert answers[0] != answers[1]


@pytest.mark.parametrize(
    "penalties",
    [
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.75},
        {"presence_penalty": 2},
        {"frequency_penalty": -0.25},
        {"repetition_penalty": 1.125, "presence_penalty": -1.5, "frequency_penalty": 0.5},
    ],
)
def test_penalized_tokens_are_pythons(llm, model, penalties):
    prompt = some_ids(150)
    ours = greedy(model, prompt, 80, **penalties).token_ids
    assert ours == expected(llm, prompt, 80, **penalties).token_ids
    assert ours != greedy(model, prompt, 80).token_ids


def test_stop_strings_end_the_answer_where_pythons_do(llm, model):
    rng, reasons = random.Random(0), []
    for seed in range(40):
        prompt = some_ids(5, seed)
        text = greedy(model, prompt).text.replace("\0", "?")
        starts = [rng.randrange(len(text)) for _ in range(rng.randint(1, 3))]
        # Those with the ending never match, but their starts are held back.
        stop = [text[at : at + rng.randint(1, 9)] + rng.choice(["", "中!"]) for at in starts]
        ours, theirs = greedy(model, prompt, stop=stop), expected(llm, prompt, stop=stop)
        assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)
        assert ours.finish_reason == theirs.finish_reason
        reasons.append(ours.finish_reason)
    assert set(reasons) == {"stop", "length"}


def test_of_stop_strings_the_first_to_end_wins_and_then_the_longest(llm, model):
    text = greedy(model, TEXT).text
    for stop, end in [([text[4:12], text[6:10]], 6), ([text[6:10], text[4:10], text[5:10]], 4)]:
        assert greedy(model, TEXT, stop=stop).text == expected(llm, TEXT, stop=stop).text
        assert greedy(model, TEXT, stop=stop).text == text[:end]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop": ["a", ""]}, r"stop\[1\] must be from 1 to 1024 bytes of UTF-8"),
        ({"stop": ["a" * 1024, "a" * 1025]}, r"stop\[1\] must be"),
        ({"stop": [b"\xe4\xb8"]}, r"stop\[0\] must be"),
        ({"stop": ["a"] * 65}, "stop_count must be at most 64"),
        ({"stop": [None]}, "stop and its strings must not be NULL"),
        ({"stop_count": 1}, "stop and its strings must not be NULL"),
        ({"repetition_penalty": -1}, "repetition_penalty must be"),
        ({"presence_penalty": 2.5}, "presence_penalty and frequency_penalty must be"),
        ({"frequency_penalty": np.nan}, "presence_penalty and frequency_penalty must be"),
    ],
)
def test_bad_stop_strings_and_penalties_are_named(model, settings, message):
    with pytest.raises(LibraryError, match=f"INVALID_ARGUMENT: {message}"):
        greedy(model, TEXT, **settings)


def test_nothing_is_read_past_a_sampling_of_the_released_size(model):
    beyond = {"repetition_penalty": -1, "model_defaults": 1, "stop_count": 1}
    ours = greedy(model, TEXT, size=ctypes.sizeof(ReleasedSampling), **beyond)
    assert ours.token_ids == greedy(model, TEXT).token_ids


@pytest.mark.parametrize(
    "defaults",
    [
        {},
        {"temperature": 0, "repetition_penalty": 1.5},
        {"temperature": 0.5, "top_k": 9, "top_p": 0.75},
        {"top_k": -1, "min_p": 0.5},
    ],
)
def test_the_models_defaults_fill_what_is_left_at_0(tiny_package, unpacked, tmp_path, defaults):
    path = remade(tiny_package, tmp_path / "m.pkg", sampling_defaults=defaults)
    own = {"temperature": 2, "top_k": 30, "top_p": 1, "min_p": 0.125, "repetition_penalty": 1}
    with LLM(path, threads=1) as llm, Model(unpacked(path)) as model:
        for given in ({}, own):
            ours = greedy(model, TEXT, 40, model_defaults=1, seed=hashed_seed(1, 0), **given)
            params = SamplingParams(max_tokens=40, ignore_eos=True, seed=1, **given)
            assert ours.token_ids == llm.generate([TEXT], params)[0].token_ids
            assert ours.token_ids != greedy(model, TEXT, 40).token_ids
        assert greedy(model, TEXT).token_ids == expected(llm, TEXT).token_ids


@pytest.mark.parametrize("name", ["bert_embedder", "xlm_roberta_embedder", "qwen3_embedder"])
def test_embeddings_are_pythons(package, unpacked, name):
    path = package(name)
    with LLM(path, threads=1) as llm, Model(unpacked(path)) as model:
        longest = model.info.max_model_len
        for prompt in (some_ids(longest), [5], TEXT):
            np.testing.assert_allclose(model.embed(prompt), llm.embed([prompt])[0], atol=1e-6)
        with pytest.raises(LibraryError, match=f"TOO_LONG: the prompt has {longest + 1} tokens"):
            model.embed([5] * (longest + 1))


@pytest.mark.parametrize("method", ["cls", "mean", "mean_sqrt_length", "weighted_mean", "max"])
def test_each_way_of_pooling_holds_across_chunks(package, unpacked, tmp_path, method):
    pooling = {"method": method, "activation": "none"}
    path = altered(
        package("qwen3_embedder"),
        tmp_path / "m.pkg",
        lambda m: m["model"]["pooling"].update(pooling),
    )
    with LLM(path, threads=1) as llm, Model(unpacked(path)) as model:
        ids = some_ids(300)
        np.testing.assert_allclose(model.embed(ids), llm.embed([ids])[0], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("method", ["cls", "last", "mean_sqrt_length", "weighted_mean", "max"])
def test_text_gets_the_default_prompt_and_the_saved_width(package, unpacked, tmp_path, method):
    path = altered(
        package("prompted_decoder"),
        tmp_path / "m.pkg",
        lambda m: m["model"]["pooling"].update(method=method),
    )
    with LLM(path, threads=1) as llm, Model(unpacked(path)) as model:
        assert model.info.embedding_width == 16
        for prompt in (TEXT, TEXT * 9, [9, 8, 7]):
            np.testing.assert_allclose(model.embed(prompt), llm.embed([prompt])[0], atol=1e-6)
        assert len(model.tokenize(TEXT)) > len(model.tokenize(TEXT, verbatim=True))
        with pytest.raises(LibraryError, match="INVALID_ARGUMENT: the text has nothing to pool"):
            model.embed("")


def test_a_head_is_cut_to_the_saved_width_too(package, unpacked):
    path = package("prompted_encoder")
    with LLM(path, threads=1) as llm, Model(unpacked(path)) as model:
        np.testing.assert_allclose(model.embed([9, 8, 7]), llm.embed([9, 8, 7])[0], atol=1e-6)


def test_verbatim_text_gets_no_start_or_end_token(package, unpacked):
    with Model(unpacked(package("xlm_roberta_embedder"))) as model:
        assert model.tokenize(TEXT)[1:-1] == model.tokenize(TEXT, verbatim=True)


def test_a_task_that_the_model_lacks_is_named(package, unpacked, model):
    with pytest.raises(LibraryError, match="UNSUPPORTED: this model generates"):
        model.embed([1], capacity=999)
    with Model(unpacked(package("bert_embedder"))) as embedder:
        with pytest.raises(LibraryError, match="UNSUPPORTED: this model embeds"):
            embedder.generate([1])
        with pytest.raises(LibraryError, match=r"INVALID_ARGUMENT: .* room for 72 floats"):
            embedder.embed([1], capacity=71)
