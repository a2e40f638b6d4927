"""Batches of embeddings, classifying and scoring from C, against the Python runtime."""

import json
import subprocess
from ctypes import byref, c_float, c_size_t
from functools import partial

import numpy as np
import pytest
from click.testing import CliRunner

from aotpack.builder import build
from aotpack.cli.main import main
from aotpack.runtime import LLM
from support.c_examples import example_for
from support.c_library import (
    LibraryError,
    Model,
    ReleasedPrompt,
    ShouldCancel,
    array_of,
    c_message,
    c_prompt,
    compile_example,
    run_tool,
    unpack,
)
from support.instruction_sets import is_x86
from support.packages import altered
from support.pooling_checkpoints import BIASED_ENCODERS, E5, MINILM, RERANKER, write_pooling_model

QUERY = "Where does it RAIN?"
TEXTS = ["It's raining in Spain: 12 élèves [SEP]</s> 中文", "a", " ", "The rain stays. " * 5]

assert_close = partial(np.testing.assert_allclose, atol=1e-6, rtol=1e-5, strict=True)


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.fixture
def both(package, unpacked, tmp_path):
    """both(name) is that model in Python and in C."""
    opened = []

    def open_both(name):
        if name in BIASED_ENCODERS:
            folder = write_pooling_model(name, tmp_path / name)
            path = build(folder, weights="f32", output=tmp_path / f"{name}.pkg")
        else:
            path = package(name) if isinstance(name, str) else name
        opened.extend([LLM(path, threads=1), Model(unpacked(path))])
        return opened[-2:]

    yield open_both
    for each in opened:
        each.__exit__()


@pytest.mark.parametrize(
    "name",
    [
        *("bert_embedder", "prompted_decoder"),
        *slow("xlm_roberta_embedder", "qwen3_embedder", "prompted_encoder"),
        *slow("mpnet_embedder", "modernbert_embedder"),
    ],
)
def test_a_batch_of_embeddings_and_their_cosines_are_pythons(both, name):
    llm, model = both(name)
    longest = [7] * min(model.info.max_model_len, 300)
    texts = [text + "x y" for text in TEXTS]
    prompts = [*texts, [5], longest, [6], *texts * 8, longest, [9, 8]]  # several steps' worth
    assert_close(embeddings := model.embed_batch(prompts), llm.embed(prompts))
    assert_close(embeddings[3], model.embed(prompts[3]))
    assert_close(model.embed_batch([[5], [6], [7]]), llm.embed([[5], [6], [7]]))
    assert_close(model.score(QUERY, texts), llm.score(QUERY, texts))
    assert (model.info.label_count, model.embed_batch([]).size) == (0, 0)


def test_many_documents_keep_their_order(both):
    llm, model = both("bert_embedder")
    documents = [str(number) for number in range(300)]
    assert_close(model.score(QUERY, documents), llm.score(QUERY, documents))


@pytest.mark.parametrize(
    "name", ["roberta_classifier", *slow("llama_classifier", "modernbert_classifier")]
)
def test_a_classifiers_labels_and_probabilities_are_pythons(both, name):
    llm, model = both(name)
    assert model.info.labels[: model.info.label_count] == [b"sad", b"calm", b"glad"]
    assert model.info.embedding_width == 0
    prompts = [*TEXTS, [9, 8, 7]]
    assert_close(model.classify(prompts), llm.classify(prompts))
    with pytest.raises(LibraryError, match="UNSUPPORTED: this model has 3 labels, and only"):
        model.score(QUERY, TEXTS)


@pytest.mark.parametrize("name", ["bert_reranker", *slow("prompted_reranker", RERANKER)])
def test_a_rerankers_scores_are_pythons(both, name):
    llm, model = both(name)
    documents = [*TEXTS, ""] * 5
    for query in (QUERY, ""):
        assert_close(model.score(query, documents), llm.score(query, documents))
    assert_close(model.classify(TEXTS), llm.classify(TEXTS))


@pytest.mark.parametrize("activation", ["none", "sigmoid"])
def test_each_activation_of_a_classifier(both, package, tmp_path, activation):
    def change(manifest):
        manifest["model"]["pooling"].update(activation=activation, labels=["", "é", "a\0b"])

    llm, model = both(altered(package("roberta_classifier"), tmp_path / "m.pkg", change))
    assert_close(model.classify(TEXTS), llm.classify(TEXTS))
    assert model.info.labels[:3] == [b"", "é".encode(), b"a?b"]


def test_an_error_names_the_input_and_the_limit(both):
    embedder, reranker = both("bert_embedder")[1], both("bert_reranker")[1]
    long = "a " * 200
    for call, message in [
        (
            lambda: embedder.embed_batch(["a", long]),
            "TOO_LONG: prompt 1: .* 202 tokens, .* for 128",
        ),
        (lambda: embedder.embed_batch([[1], [2], [-1]]), "prompt 2: the prompt holds -1"),
        (lambda: embedder.embed_batch(["a", [c_message("user", "a")]]), "UNSUPPORTED: prompt 1"),
        (lambda: embedder.embed_batch(["a", "b"], 143), "room for 72 floats for each prompt"),
        (lambda: embedder.score(long, ["a"]), "TOO_LONG: query 0"),
        (lambda: embedder.score("a", ["a"] * 299 + [None]), "document 299: it is NULL"),
        (lambda: embedder.score(None, ["a"]), "INVALID_ARGUMENT: query, documents and scores"),
        (lambda: embedder.classify(["a"], 99), "this model embeds, and does not classify"),
        (lambda: reranker.score("a", ["a", long]), "query with document 1: .* 204 tokens"),
        (lambda: reranker.score("a", [b"\xff"]), "query with document 0: the text is not UTF-8"),
        (lambda: reranker.embed("a", 99), "this model classifies, and does not embed"),
        (lambda: reranker.generate("a"), "this model classifies, and does not generate"),
    ]:
        with pytest.raises(LibraryError, match=message):
            call()
    assert_close(embedder.embed_batch(["a"])[0], embedder.embed("a"))


def test_a_batch_may_be_of_the_first_releases_prompts(both):
    _, model = both("bert_embedder")
    prompts, results = array_of(ReleasedPrompt, map(c_prompt, TEXTS)), (c_float * (4 * 72))()
    model.call("embed_batch", model.handle, prompts, c_size_t(4), byref(results), c_size_t(4 * 72))
    assert_close(np.reshape(results, (4, 72)), model.embed_batch(TEXTS))


@pytest.mark.parametrize("name", ["bert_embedder", "prompted_decoder"])
def test_a_batch_may_be_cancelled_part_way(package, unpacked, name):
    answers = iter([0, 1])
    should_cancel = ShouldCancel(lambda _: next(answers, 0))
    with Model(unpacked(package(name)), should_cancel=should_cancel) as model:
        prompts = [[7] * 100] * 40
        with pytest.raises(LibraryError, match="CANCELLED"):
            model.embed_batch(prompts)
        assert_close(model.embed_batch(prompts)[-1], model.embed(prompts[0]))


@pytest.mark.parametrize("name", ["bert_embedder", *slow(MINILM, E5)])
def test_the_example_prints_what_the_command_does(package, unpacked, name):
    path = package(name)
    example = compile_example(folder := unpacked(path), name="embed")
    for text in [*TEXTS, "", "query: Naïve café-goers' \uff26ull-width text 😀"]:
        theirs = CliRunner().invoke(main, ["embed", str(path), text]).stdout
        assert_close(json.loads(run_tool(example, folder, text)), json.loads(theirs))
    long = "a " * 600
    theirs = CliRunner().invoke(main, ["embed", str(path), long])
    ours = subprocess.run([example, folder, long], capture_output=True, text=True)
    assert (ours.returncode, ours.stdout) == (theirs.exit_code, theirs.stdout) == (1, "")
    assert "has 602 tokens" in ours.stderr
    assert "has 602 tokens" in theirs.stderr


@pytest.mark.slow
@pytest.mark.skipif(not is_x86(), reason="compares with an x86 host")
@pytest.mark.parametrize("platform", ["linux-aarch64", "windows-x86_64"])
def test_the_example_embeds_alike_on_another_platform(checkpoint, tmp_path, platform):
    options = {"platform": f"linux-x86_64,{platform}"}
    path = build(
        checkpoint("bert_embedder"),
        weights="f32",
        target_options=options,
        output=tmp_path / "m.pkg",
    )
    folder = unpack(path, tmp_path / "model", "--platform", platform)
    printed = example_for(platform, folder, "embed")(folder, TEXTS[0])
    with LLM(path, threads=1) as llm:
        assert_close(np.float32(json.loads(printed)), llm.embed(TEXTS[0])[0])
