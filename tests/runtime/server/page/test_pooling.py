"""Trying an embedder, a reranker and a classifier in the page."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect

from aotpack.builder import build
from support.page import MARKUP, clipboard_after, rows, submit
from support.pictures import noise, saved
from support.retrieval_checkpoints import write_retrieval_model
from support.server import serving

pytestmark = pytest.mark.slow

TEXTS = ["A cat sat.", MARKUP, "Rain is due on Tuesday."]
TYPED = "\n\n".join(TEXTS)


def check_ranking(page, server):
    submit(page, TYPED)
    expect(page.locator("#error")).to_contain_text("Give a query")
    page.fill("#query", "Weather?")
    page.press("#query", "Enter")
    expect(page.locator(".user").last).to_contain_text("Weather?")
    reply = server.http.post("/v1/rerank", json={"query": "Weather?", "documents": TEXTS}).json()
    texts, scores = zip(*rows(page), strict=True)
    assert list(texts) == [each["document"]["text"] for each in reply["results"]]
    expected = [each["relevance_score"] for each in reply["results"]]
    assert list(map(float, scores)) == pytest.approx(expected, abs=1e-4)


def test_an_embedder_embeds_and_ranks(visit, package):
    with serving(package("bert_embedder")) as server:
        page = visit(server)
        expect(page.locator("#verification")).to_contain_text("Lowest cosine")
        submit(page, f"Short\n\n{'word ' * 500}")
        expect(page.locator("#error")).to_contain_text("line 3 is too long")

        submit(page, TYPED)
        reply = server.http.post("/v1/embeddings", json={"input": TEXTS}).json()
        vectors = np.array([each["embedding"] for each in reply["data"]])
        texts, cosines, _ = zip(*rows(page), strict=True)
        assert list(texts) == TEXTS
        assert list(map(float, cosines)) == pytest.approx(vectors @ vectors[0], abs=1e-3)
        expect(page.locator(".speed")).to_contain_text(f"{vectors.shape[1]} dimensions")
        copied = json.loads(clipboard_after(page, page.get_by_label("Copy as JSON")))
        np.testing.assert_allclose([each["embedding"] for each in copied], vectors, atol=1e-5)
        expect(page.locator("#message")).to_have_value(TYPED)

        page.select_option("#task", "score")
        check_ranking(page, server)


def test_a_reranker_ranks(visit, package):
    with serving(package("bert_reranker")) as server:
        page = visit(server)
        expect(page.locator("#send")).to_have_text("Rank")
        check_ranking(page, server)


def test_a_classifier_names_its_classes(visit, package):
    labels = ["sad", "calm", "glad"]
    with serving(package("roberta_classifier")) as server:
        page = visit(server)
        expect(page.locator("#send")).to_have_text("Classify")
        for text in TEXTS:
            page.keyboard.insert_text(text)
            page.keyboard.press("Enter")
        page.keyboard.press("Control+Enter")
        expect(page.locator(".results")).to_be_visible()
        reply = server.http.post("/classify", json={"input": TEXTS}).json()
        for (_, label, scores), each in zip(rows(page), reply["data"], strict=True):
            shown = {name: float(value) for name, value in map(str.split, scores.splitlines())}
            assert label == each["label"]
            assert shown == pytest.approx(dict(zip(labels, each["probs"], strict=True)), abs=1e-3)


@pytest.mark.parametrize("name", ["vl_embedder", "vl_reranker"])
def test_pictures_are_ranked_beside_texts(visit, name, tmp_path):
    build(write_retrieval_model(name, tmp_path / name), weights="f32", output=tmp_path / "m.pkg")
    (good := tmp_path / "good.png").write_bytes(saved(noise(64, 64)))
    (bad := tmp_path / "bad.png").write_text("no picture")
    with serving(tmp_path / "m.pkg") as server:
        page = visit(server)
        expect(page.locator("#attach")).to_be_visible()
        page.select_option("#task", "score")
        page.set_input_files("#files", [bad, good])
        expect(page.locator("#error")).to_contain_text("bad.png: ")
        expect(page.locator("#error")).not_to_contain_text("[0]")
        page.fill("#query", "Noise")
        submit(page, "A cat")
        assert sorted(name for name, _ in rows(page)) == ["A cat", "good.png"]
