"""Whole embedders and classifiers against transformers and sentence-transformers."""

import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from aotpack.builder import VerificationError, build
from aotpack.builder.conformance.pooling_checks import check_pooling_model, pooled_ways, texts_for
from aotpack.builder.progress import Progress
from aotpack.builder.verify.again import verify_against
from aotpack.runtime import LLM
from aotpack.runtime.package import Package
from aotpack.targets.cpu.build.lowerings import LOWERINGS
from support import reference
from support.pooling_checkpoints import (
    E5,
    MINILM,
    POOLING_MODELS,
    RERANKER,
    edit_json,
    write_modules,
)

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has a population of 3,520,031 registered inhabitants.",
    "Berlin is well known for its museums.",
    "Hi",
    "NEW YORK is a larger city than the capital of Germany, and far from it.",
    "Überall a🦜鬱",
]
slow = pytest.mark.slow


def their_embeddings(source, texts=TEXTS):
    model = SentenceTransformer(str(source), device="cpu", model_kwargs={"dtype": torch.float32})
    return model.encode(texts, batch_size=1), model.max_seq_length


def their_scores(source):
    model = CrossEncoder(str(source), device="cpu", model_kwargs={"dtype": torch.float32})
    return model.predict([(QUERY, text) for text in TEXTS], batch_size=1)


@pytest.mark.parametrize("name", POOLING_MODELS)
def test_f32_equals_transformers_in_every_way(name, checkpoint, package):
    check_pooling_model(package(name), checkpoint(name))


@pytest.mark.parametrize(
    ("name", "ways"),
    [
        ("bert_embedder", {"alone", "batched"}),
        ("qwen3_embedder", {"alone", "batched", "cached", "chunked"}),
    ],
)
def test_int8_gives_identical_results_in_every_way(name, ways, package):
    results = pooled_ways(package(name, "int8"), texts_for(package(name, "int8")))
    assert results.keys() == ways
    for way, result in results.items():
        assert np.array_equal(result, results["alone"]), way


def test_the_conformance_check_fails_a_package_of_another_model(checkpoint, package, tmp_path):
    other = shutil.copytree(checkpoint("bert_embedder"), tmp_path / "model")
    edit_json(other / "config.json", hidden_act="relu")
    with pytest.raises(AssertionError, match="alone"):
        check_pooling_model(package("bert_embedder"), other)


@pytest.mark.parametrize("name", [name for name in POOLING_MODELS if name.endswith("embedder")])
def test_texts_embed_as_in_sentence_transformers(name, checkpoint, package):
    expected, max_length = their_embeddings(checkpoint(name))
    with LLM(package(name)) as llm:
        np.testing.assert_allclose(llm.embed(TEXTS), expected, atol=2e-5)
    assert Package.open(package(name)).manifest["model"]["max_model_len"] == max_length


def test_pairs_score_as_in_sentence_transformers(checkpoint, package):
    with LLM(package("bert_reranker")) as llm:
        scores = llm.score(QUERY, TEXTS)
    np.testing.assert_allclose(scores, their_scores(checkpoint("bert_reranker")), atol=2e-5)


def test_a_classifier_has_its_labels_and_all_of_its_positions(checkpoint, package):
    ids = list(range(200, 360))
    expected = torch.tensor(reference.logits(checkpoint("roberta_classifier"), ids)).softmax(-1)
    with LLM(package("roberta_classifier")) as llm:
        assert list(llm.labels) == ["sad", "calm", "glad"]
        np.testing.assert_allclose(llm.classify([ids])[0], expected, atol=2e-5)
    assert Package.open(package("roberta_classifier")).manifest["model"]["max_model_len"] == 160


@slow
@pytest.mark.parametrize("mode", ["max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens"])
def test_the_other_pooling_modes_hold_in_chunks(mode, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_embedder"), tmp_path / "model")
    write_modules(folder, mode, normalize=False)
    path = build(folder, weights="f32", output=tmp_path / "out.pkg")
    with LLM(path, max_num_batched_tokens=7) as llm:
        np.testing.assert_allclose(llm.embed(TEXTS), their_embeddings(folder)[0], atol=2e-4)


def test_convert_makes_an_embedder_of_a_generator(checkpoint, tmp_path):
    warnings, progress = [], Progress()
    progress.warn = warnings.append
    source, path = checkpoint("llama"), tmp_path / "out.pkg"
    build(source, weights="f32", convert="embed", output=path, progress=progress)
    with torch.no_grad():
        last = reference.load(source).model(torch.tensor([[5, 6, 7]])).last_hidden_state[0, -1]
    with LLM(path) as llm:
        np.testing.assert_allclose(llm.embed([[5, 6, 7]])[0], last / last.norm(), atol=2e-5)
    assert not warnings
    assert verify_against(Package.open(path), str(source), progress)["cosine"] > 0.99999


@pytest.mark.parametrize(
    ("name", "op", "fault"),
    [
        ("bert_embedder", "mm_encoder_attention", {"scale": 0.1}),
        pytest.param("bert_reranker", "linear", {"bias": None}, marks=slow),
    ],
)
def test_a_wrong_lowering_fails_the_build(name, op, fault, checkpoint, tmp_path, monkeypatch):
    def wrong(*args, **kwargs):
        is_sound = op == "linear" and kwargs["x"].name != "pooled"  # all but the head
        right(*args, **(kwargs if is_sound else kwargs | fault))

    right = LOWERINGS[op]
    monkeypatch.setitem(LOWERINGS, op, wrong)
    with pytest.raises(VerificationError, match="verification failed"):
        build(checkpoint(name), weights="f32", output=tmp_path / "out.pkg")


@pytest.mark.parametrize(
    ("name", "weights", "lowest"),
    [
        (MINILM, "int8", 0.995),
        pytest.param(MINILM, "f32", 0.9999, marks=slow),
        pytest.param(E5, "int8", 0.995, marks=slow),
        pytest.param(E5, "f32", 0.9999, marks=slow),
    ],
)
def test_a_real_embedder_agrees_with_sentence_transformers(name, weights, lowest, package):
    texts = [*TEXTS, " ".join(TEXTS * 4)]
    with LLM(package(name, weights)) as llm:
        cosines = (llm.embed(texts) * their_embeddings(name, texts)[0]).sum(axis=1)
    assert cosines.min() >= lowest
    assert Package.open(package(name, weights)).manifest["verification"]["cosine"] >= lowest


@slow
@pytest.mark.parametrize(("weights", "tolerance"), [("f32", 1e-3), ("int8", 0.2)])
def test_a_real_reranker_gives_the_same_scores_and_order(weights, tolerance, package):
    expected = their_scores(RERANKER)
    with LLM(package(RERANKER, weights)) as llm:
        scores = llm.score(QUERY, TEXTS)
    np.testing.assert_allclose(scores, expected, atol=tolerance)
    assert scores.argsort().tolist() == expected.argsort().tolist()
