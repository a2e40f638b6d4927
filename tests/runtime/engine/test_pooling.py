"""Pooling through the engine. The builder's tests hold the hidden rows to transformers."""

import random

import numpy as np
import pytest
from tokenizers import Tokenizer

from aotpack.runtime import LLM, EngineError, RequestError
from aotpack.runtime.inputs.pooling_chats import Pair
from aotpack.runtime.inputs.pooling_prompts import pooling_prompts
from aotpack.runtime.inputs.prompts import InputProcessor
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from support.packages import altered

PROMPTS = [[*range(50, 90), *tail] for tail in ([7], [8, 9, 10])] + [[3]]
METHODS = {
    "cls": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_length": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "weighted_mean": lambda rows: np.average(rows, 0, np.arange(len(rows)) + 1),
    "max": lambda rows: rows.max(0),
}


@pytest.fixture
def decoder(tiny_package, tmp_path):
    """A decoder whose logits stand in for hidden rows."""

    def make(method="last", task="embed", activation="none", **options):
        def change(manifest):
            pooling = {"task": task, "method": method, "activation": activation, "labels": []}
            manifest["model"]["pooling"] = pooling | {"width": manifest["model"]["vocab_size"]}

        return LLM(altered(tiny_package, tmp_path / "a.pkg", change), threads=1, **options)

    return make


@pytest.mark.parametrize("method", METHODS)
def test_a_decoder_pools_alike_whole_chunked_cached_and_preempted(method, decoder, monkeypatch):
    with decoder(method, enable_prefix_caching=False) as llm:
        whole = llm.embed(PROMPTS)
        expected = [METHODS[method](llm.logits(ids).astype(np.float64)) for ids in PROMPTS]
    np.testing.assert_allclose(whole, expected, rtol=1e-5, atol=1e-5)

    with decoder(method, max_num_batched_tokens=7) as llm:
        scheduler, turns = llm._frontend.engine.scheduler, iter(range(99))
        schedule = scheduler.schedule

        def preempt_at_times():
            if next(turns) in (2, 6) and scheduler.running:
                scheduler.requeue(scheduler.running[0])
            return schedule()

        monkeypatch.setattr(scheduler, "schedule", preempt_at_times)
        for _ in range(2):
            np.testing.assert_array_equal(llm.embed(PROMPTS), whole)
        assert bool(llm.stats().prefix_cache_hits) == (method == "last")


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        ("normalize", lambda x: x / np.sqrt((x * x).sum(1, keepdims=True))),
        ("sigmoid", lambda x: np.exp(x) / (1 + np.exp(x))),
        ("softmax", lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
    ],
)
def test_the_activation_applies_unless_it_is_declined(activation, formula, decoder):
    with decoder(task="classify", activation=activation) as llm:
        raw = llm.classify(PROMPTS, use_activation=False)
        np.testing.assert_array_equal(raw[2], llm.logits(PROMPTS[2])[0])
        np.testing.assert_allclose(llm.classify(PROMPTS), formula(raw), rtol=1e-5)


@pytest.mark.parametrize("call", ["generate", "stream", "logits"])
@pytest.mark.parametrize("prompt", [b"ab", {4, 5}, None])
def test_no_other_call_takes_these_for_token_ids(call, prompt, tiny_package):
    with LLM(tiny_package) as llm, pytest.raises(RequestError, match="text or a list of token ids"):
        getattr(llm, call)(prompt)


def test_an_embedder_scores_by_cosine(decoder):
    with decoder() as llm:
        a, b, c = (v / np.linalg.norm(v) for v in llm.embed(["a", "bee", "sea"]))
        np.testing.assert_allclose(llm.score("a", ["bee", "sea"]), [a @ b, a @ c], atol=1e-6)
        np.testing.assert_allclose(llm.score(["a", "sea"], ["bee", "a"]), [a @ b, c @ a], atol=1e-6)
        assert llm.score("a", []).shape == (0,) and llm.embed([]).shape == (0, len(a))
        with pytest.raises(RequestError, match="2 queries and 3 documents"):
            llm.score(["a", "b"], ["a", "b", "c"])


def test_a_task_that_a_package_lacks_names_those_that_it_has(decoder, tiny_package):
    messages = [{"role": "user", "content": "a"}]
    with decoder() as llm:
        for call, argument in [("generate", "a"), ("chat", messages), ("stream", "a")]:
            with pytest.raises(RequestError, match="cannot generate; its tasks are: embed, score"):
                getattr(llm, call)(argument)
        with pytest.raises(RequestError, match="cannot classify"):
            llm.classify("a")
    with decoder(task="classify") as llm, pytest.raises(RequestError, match=r"are: classify$"):
        llm.score("a", "b")
    with LLM(tiny_package) as llm, pytest.raises(RequestError, match=r"embed.*are: generate"):
        llm.embed("a")


@pytest.mark.parametrize(
    ("prompts", "truncate", "message"),
    [
        (["a", [1] * 41], None, "input 1 is too long: it has 41 tokens.*40"),
        (["a", ""], None, "input 1 is empty"),
        ([[475]], None, "0 to 474"),
        (["a", None], None, "text or a list of token ids"),
        (b"a", None, "not bytes"),
        (["a", b"a"], None, "not bytes"),
        (bytearray(b"a"), None, "not bytearray"),
        ([{4: 5}], None, "not dict"),
        ({"a"}, None, "not set"),
        ("\ud800", None, "Unicode"),
        *(("a", limit, "from 1 to 40") for limit in (0, -2, 41, 1.5, True)),
    ],
    ids=ascii,
)
def test_a_bad_input_is_named(prompts, truncate, message, decoder):
    with decoder(max_model_len=40) as llm, pytest.raises(RequestError, match=message):
        llm.embed(prompts, truncate_prompt_tokens=truncate)


@pytest.mark.parametrize(
    ("queries", "documents", "keywords", "field", "message"),
    [
        ("a", {"name": "text"}, {}, "documents", "a list of texts"),
        ("a", ["b", ""], {}, "documents", "document 1 is empty"),
        (["a", "~" * 41], ["b", "c"], {}, "queries", "query 1 is too long"),
        ("a", "b", {"use_activation": None}, "use_activation", "True or False"),
    ],
)
def test_a_bad_pair_is_named(queries, documents, keywords, field, message, decoder):
    with decoder(max_model_len=40) as llm, pytest.raises(RequestError, match=message) as caught:
        llm.score(queries, documents, **keywords)
    assert caught.value.field == field


def test_a_nan_fails_only_its_own_call(decoder, monkeypatch):
    with decoder("max") as llm:
        executor, expected = llm._frontend.engine.executor, llm.embed([[4]])
        run = executor.run

        def poison(program, inputs):
            (rows,) = run(program, inputs)
            rows[inputs["token_ids"][:, 0] == 5, 0] = np.nan
            return [rows]

        monkeypatch.setattr(executor, "run", poison)
        with pytest.raises(EngineError, match="not finite"):
            llm.embed([[4], [6, 5, 7], [4]])
        np.testing.assert_array_equal(llm.embed([[4]]), expected)
        assert llm.stats().running == 0


def test_an_encoders_texts_are_packed_whole_and_a_long_one_runs_alone(package, monkeypatch):
    prompts = [list(range(5, 5 + length)) for length in (3, 9, 8, 50, 1, 20, 2)]
    with LLM(package("bert_embedder"), threads=1, max_num_batched_tokens=21) as llm:
        alone = np.concatenate([llm.embed(ids) for ids in prompts])
        executor, steps = llm._frontend.engine.executor, []
        run = executor.run

        def record(program, inputs):
            steps.append(np.diff(inputs["cu_seqlens"][:, 0]).tolist())
            assert len(inputs["token_ids"]) == sum(steps[-1])
            return run(program, inputs)

        monkeypatch.setattr(executor, "run", record)
        np.testing.assert_array_equal(llm.embed(prompts), alone)
    assert steps == [[3, 9, 8], [50], [1, 20], [2]]


@pytest.mark.parametrize("name", ["bert_reranker", "roberta_classifier", "qwen3_embedder"])
@pytest.mark.parametrize("as_batch", [False, True])
def test_truncation_equals_that_of_the_tokenizers_library(name, as_batch, package, monkeypatch):
    monkeypatch.setattr("aotpack.runtime.inputs.prompts._LONG_TEXT", 0 if as_batch else 10**9)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    maker = InputProcessor(Package.open(package(name)), EngineOptions())
    reference = Tokenizer.from_str(maker.tokenizer.to_str())
    texts = ["".join(random.Random(n).choices("the cat ", k=n)) for n in (1, 9, 20, 21, 60)]
    inputs = texts + [Pair(a, b) for a in texts for b in texts]
    for limit in (7, 8, 30, 31):
        reference.enable_truncation(limit)
        expected = [reference.encode(*([x] if isinstance(x, str) else x)) for x in inputs]
        assert [
            (p.token_ids, p.token_types) for p in pooling_prompts(maker, inputs, 40, limit)
        ] == [(encoding.ids, encoding.type_ids) for encoding in expected]
