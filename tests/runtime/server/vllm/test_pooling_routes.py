"""The pooling routes give what the Python API does, in vLLM's forms."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aotpack.runtime import LLM
from support.packages import altered
from support.server import serving

TEXTS = ["the cat sat", "a dog", "rain in the night " * 4]


def served(name):
    @pytest.fixture(scope="module")
    def fixture(package):
        with serving(package(name), "--threads", 1) as server, LLM(package(name)) as server.llm:
            yield server

    return fixture


embedder, reranker = served("bert_embedder"), served("bert_reranker")


def post(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
@pytest.mark.parametrize("given", [TEXTS[0], TEXTS, [5, 6], [[5, 6], [7]]], ids=str)
def test_embeddings_reach_openais_client(given, form, embedder):
    reply = embedder.client.embeddings.create(model=embedder.model, input=given, **form)
    expected = embedder.llm.embed(given)
    np.testing.assert_array_equal([each.embedding for each in reply.data], expected)
    assert [each.index for each in reply.data] == list(range(len(expected)))


def test_normalize_holds_for_a_model_that_does_not_normalize(package, embedder, tmp_path):
    def change(manifest):
        manifest["model"]["pooling"]["activation"] = "none"

    def vectors(server, **options):
        data = post(server, "/v1/embeddings", input=TEXTS, **options)["data"]
        return [each["embedding"] for each in data]

    with serving(altered(package("bert_embedder"), tmp_path / "a.pkg", change)) as plain:
        raw, unit = vectors(plain), vectors(plain, normalize=True)
    assert raw == vectors(embedder, normalize=False) != unit
    assert unit == vectors(embedder) == vectors(embedder, normalize=True)


def test_usage_and_metrics_count_the_tokens_that_ran(embedder):
    names = ("vllm:prompt_tokens_total", "vllm:request_success_total")
    before = [embedder.metric(name) for name in names]
    texts = ["cat " * 30_000, "cat " * 20]  # the first is past the limit on characters
    reply = post(embedder, "/v1/embeddings", input=texts, truncate_prompt_tokens=9)
    assert reply["data"][0]["embedding"] == reply["data"][1]["embedding"]
    assert reply["usage"]["prompt_tokens"] == reply["usage"]["total_tokens"] == 18
    assert [embedder.metric(name) for name in names] == [before[0] + 18, before[1] + 2]
    assert embedder.is_idle()


@pytest.mark.parametrize("kind", ["embedder", "reranker"])
def test_score_and_rerank(kind, request):
    server = request.getfixturevalue(kind)
    expected = server.llm.score("cat", TEXTS).tolist()
    for path, names in [("/score", ("queries", "documents")), ("/v1/score", ("text_1", "text_2"))]:
        data = post(server, path, **dict(zip(names, ("cat", TEXTS), strict=True)))["data"]
        assert data == [{"index": i, "object": "score", "score": s} for i, s in enumerate(expected)]
    results = post(server, "/v1/rerank", query="cat", documents=TEXTS, top_n=2)["results"]
    assert results == [
        {"index": i, "document": {"text": TEXTS[i]}, "relevance_score": expected[i]}
        for i in np.argsort(expected)[:0:-1]
    ]
    assert len(post(server, "/v2/rerank", query="cat", documents=TEXTS)["results"]) == 3


def test_classify_names_the_likeliest_label(package):
    path = package("roberta_classifier")
    with serving(path, "--threads", 1) as server, LLM(path) as llm:
        for options in ({}, {"use_activation": False}):
            assert post(server, "/classify", input=TEXTS, **options)["data"] == [
                {"index": i, "label": llm.labels[p.argmax()], "probs": list(p), "num_classes": 3}
                for i, p in enumerate(llm.classify(TEXTS, **options).astype(float))
            ]
        assert llm.labels == ("sad", "calm", "glad")


@pytest.mark.parametrize(
    ("path", "body", "field", "words"),
    [
        ("/v1/embeddings", {"input": ["a", [1]]}, "input[0]", "valid"),
        ("/v1/embeddings", {"input": []}, "input", "empty"),
        ("/v1/embeddings", {"input": [[1], [1] * 129]}, "input", "1 is too long: it has 129"),
        ("/v1/embeddings", {"input": "a " * 40_000}, "input", "0 is too long: it has 80000 char"),
        ("/v1/embeddings", {"input": [10**6]}, "input", "token ids run"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input", "2049 items, and the limit is 2048"),
        ("/v1/embeddings", {"input": "a", "dimensions": 73}, "dimensions", "from 1 to 72"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype", "supported"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 1}, None, "2 special tokens"),
        ("/score", {"queries": ["a", "b"], "documents": "c"}, "queries", "2 queries"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents", "documents is empty"),
        ("/score", {"queries": [], "documents": []}, "documents", "documents is empty"),
        ("/v1/rerank", {"query": "a " * 200, "documents": "b"}, "query", "query 0 is too long"),
        ("/classify", {"input": "a"}, None, "cannot classify; its tasks are: embed, score"),
        ("/v1/completions", {"prompt": "a"}, None, "cannot generate; its tasks"),
        ("/v1/chat/completions", {"messages": [{"role": "user"}]}, None, "cannot generate"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(path, body, field, words, embedder):
    reply = embedder.http.post(path, json=body)
    error = reply.json()["error"]
    assert reply.status_code == 400 and words in error["message"]
    assert field in (None, error["param"])


def test_a_chat_model_names_its_task(server):
    reply = server.http.post("/v1/embeddings", json={"input": "a"})
    assert reply.status_code == 400 and "its tasks are: generate" in reply.text


def test_openais_2048_inputs_are_taken_beside_other_requests(embedder):
    texts = [f"cat {number}" for number in range(2048)]
    with ThreadPoolExecutor() as clients:
        asked = [clients.submit(post, embedder, "/v1/embeddings", input=texts) for _ in range(2)]
    for reply in asked:
        vectors = [each["embedding"] for each in reply.result()["data"]]
        np.testing.assert_array_equal(vectors, embedder.llm.embed(texts))
    assert len(post(embedder, "/v1/rerank", query="cat", documents=texts)["results"]) == 2048
    assert embedder.is_idle()


def test_long_inputs_are_refused_before_all_are_tokenized(embedder):
    with embedder.memory_growth() as growth:
        reply = embedder.http.post("/v1/embeddings", json={"input": ["a " * 32_500] * 256})
    error = reply.json()["error"]
    assert "input 0 is too long" in error["message"]
    assert growth.peak < 200
    assert error["code"] == "context_length_exceeded"


def test_ids_of_another_tokenizer_are_told_once_and_still_work(package):
    cure = "check_embedding_ctx_length=False"
    with serving(package("bert_embedder"), "--threads", 1) as server:
        own = post(server, "/tokenize", prompt="the cat")["tokens"]
        post(server, "/v1/embeddings", input=[own, own])
        post(server, "/v1/embeddings", input=own[1:-1], add_special_tokens=False)
        assert cure not in server.log
        for ids in (own[:-1], own[1:], [own, own[1:-1]]):
            post(server, "/v1/embeddings", input=ids)
            assert server.log.count(cure) == 1
        error = server.http.post("/v1/embeddings", json={"input": [[5, 99_999]]}).json()["error"]
        assert "token ids run" in error["message"] and cure in error["message"]


def test_pooling_gives_each_package_its_own_vector(embedder, reranker):
    data = post(embedder, "/pooling", input=TEXTS)["data"]
    np.testing.assert_array_equal(np.float32([x["data"] for x in data]), embedder.llm.embed(TEXTS))
    (entry,) = post(reranker, "/pooling", input=TEXTS[0], task="classify")["data"]
    assert entry["data"] == pytest.approx(reranker.llm.classify(TEXTS[0])[0].tolist())
    for task in ("classify", "token_embed"):
        reply = embedder.http.post("/pooling", json={"input": "a", "task": task})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "task")
