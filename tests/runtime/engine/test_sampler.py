import numpy as np
import pytest
import torch
import transformers

from aotpack.runtime import RequestError, SamplingParams
from aotpack.runtime.engine.sampler import Sampler, logprobs_of
from aotpack.runtime.engine.topk_topp_sampler import sample_tokens, top_tokens
from aotpack.runtime.targets import NOT_FINITE, Draw

LOGITS = np.random.default_rng(0).normal(0, 3, 700).astype(np.float32)


def sampler(prompt=(), index=0, stop_ids=(), **params):
    return Sampler(SamplingParams(**params)._with_defaults({}), index, prompt, stop_ids)


def sample(drawing, logits):
    rows = logits[None].copy()
    if drawing.adjusts:
        drawing.adjust(rows[0])
    (token,) = sample_tokens(rows, [drawing.next_draw(0)])
    drawing.record(token)
    return token


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0.7},
        {"temperature": 1.0, "top_k": 5},
        {"temperature": 1.3, "top_p": 0.6},
        {"temperature": 1.0, "min_p": 0.1},
        {"temperature": 1.5, "top_k": 12, "top_p": 0.8},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(params):
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    scores = torch.from_numpy(LOGITS)[None]
    for name, value in params.items():
        scores = warpers[name](value)(None, scores)
    expected, draws = scores.softmax(-1)[0].numpy(), 4000
    drawing = sampler(seed=1, **params)
    counts = np.bincount([sample(drawing, LOGITS) for _ in range(draws)], minlength=len(LOGITS))
    assert not counts[expected == 0].any()
    assert (abs(counts - draws * expected) <= 4 * np.sqrt(draws * expected) + 2).all()


def test_a_top_p_of_zero_keeps_the_best_token():
    assert sample(sampler(temperature=5, top_p=0), LOGITS) == LOGITS.argmax()


def test_a_seed_repeats_and_each_completion_draws_its_own():
    def draws(**options):
        drawing = sampler(**options)
        return [sample(drawing, LOGITS) for _ in range(20)]

    assert draws(seed=-7) == draws(seed=-7)
    assert len({tuple(d) for d in (draws(seed=7), draws(seed=8), draws(seed=7, index=1))}) == 3


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ({"presence_penalty": 1.5, "prompt": [0]}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.6}, [0, 0, 1, 0]),
        ({"repetition_penalty": 2.0, "prompt": [0]}, [1, 0, 0, 0]),
        ({"logit_bias": {2: 10}}, [2, 2, 2, 2]),
        ({"min_tokens": 2, "stop_ids": [0]}, [1, 1, 0, 0]),
    ],
    ids=str,
)
def test_penalties_and_biases(options, expected):
    logits = np.array([4, 3, -1], np.float32)
    greedy = sampler(temperature=0, **options)
    assert [sample(greedy, logits) for _ in range(4)] == expected


def test_the_repetition_penalty_pushes_a_negative_logit_down():
    logits = np.array([-1, -1.5], np.float32)
    assert sample(sampler(temperature=0, repetition_penalty=2.0, prompt=[0]), logits) == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_logit_that_is_not_finite_gives_no_token(bad, temperature):
    logits = LOGITS.copy()
    logits[333] = bad
    assert sample(sampler(temperature=temperature), logits) == NOT_FINITE


def test_top_k_keeps_ties_as_transformers_does():
    logits = np.array([[1, 2, 0, 1, 1]], np.float32)
    draws = [Draw(1, position, 0, 2, 9, 1, 0) for position in range(99)]
    assert set(sample_tokens(logits, draws)) == {0, 1, 3, 4}


@pytest.mark.parametrize("count", [1, 2, 3, 50, 700, 900])
def test_top_tokens_equal_a_full_sort(count):
    tied = LOGITS.round()
    assert top_tokens(tied, count).tolist() == np.argsort(-tied, kind="stable")[:count].tolist()


def test_logprobs_equal_log_softmax():
    expected = torch.from_numpy(LOGITS).log_softmax(-1)
    logprob, top = logprobs_of(LOGITS, 5, 3)
    assert logprob == pytest.approx(float(expected[5]), abs=1e-5)
    assert list(top) == expected.topk(3).indices.tolist()
    assert list(top.values()) == pytest.approx(expected.topk(3).values.tolist(), abs=1e-5)


def test_the_models_defaults_fill_only_what_a_request_leaves_out():
    defaults = {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.05}
    filled = SamplingParams(top_k=3)._with_defaults(defaults)
    assert (filled.temperature, filled.top_k, filled.top_p, filled.repetition_penalty) == (
        0.7,
        3,
        1,
        1.05,
    )
    assert SamplingParams(temperature=0)._with_defaults(defaults).repetition_penalty == 1


@pytest.mark.parametrize(
    "field",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"max_tokens": 0},
        {"n": 0},
        {"n": None},
        {"repetition_penalty": 0},
        {"stop": [""]},
        {"logit_bias": {1: 1e9}},
    ],
    ids=str,
)
def test_a_field_out_of_range_is_named(field):
    with pytest.raises(RequestError) as raised:
        SamplingParams(**field)
    assert raised.value.field in field and raised.value.field in str(raised.value)
