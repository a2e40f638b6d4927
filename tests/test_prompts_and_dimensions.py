"""Prompts, `include_prompt`, `truncate_dim` and `dimensions`, against sentence-transformers."""

import asyncio
import functools
import json
import shutil

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from sentence_transformers import CrossEncoder, SentenceTransformer

from aotpack.builder import VerificationError, build
from aotpack.builder.capture import model_spec
from aotpack.builder.capture.programs import capture_programs
from aotpack.builder.conformance.pooling_checks import check_pooling_model
from aotpack.builder.progress import Progress
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.text_settings import read_text_settings
from aotpack.builder.verify.again import verify_against
from aotpack.cli.main import main
from aotpack.runtime import LLM, AsyncLLM, RequestError
from aotpack.runtime.inputs.images.family import PixelRange
from aotpack.runtime.package import Package
from aotpack.runtime.package.manifest import format_version_for
from support.packages import altered
from support.pooling_checkpoints import MINILM, PROMPTS, edit_json, write_prompts
from support.server import serving

ENCODER, DECODER = "prompted_encoder", "prompted_decoder"
SETTINGS = "config_sentence_transformers.json"
TEXTS = ["the cat sat on a mat", "NEW YORK is far from Berlin.", "Überall a🦜鬱"]
MODES = {
    "cls": "cls",
    "last": "lasttoken",
    "mean": "mean",
    "mean_sqrt_length": "mean_sqrt_len_tokens",
    "weighted_mean": "weightedmean",
    "max": "max",
}
slow = pytest.mark.slow
each_embedder = pytest.mark.parametrize("name", [ENCODER, DECODER])
assert_close = functools.partial(np.testing.assert_allclose, atol=2e-5)


def theirs(source, kind=SentenceTransformer):
    return kind(str(source), device="cpu", model_kwargs={"dtype": torch.float32})


@pytest.fixture
def with_pooling(package, tmp_path):
    def make(name, **changes):
        path = tmp_path / "altered.pkg"
        return altered(package(name), path, lambda m: m["model"]["pooling"].update(changes))

    return make


@each_embedder
def test_each_prompt_the_default_and_none(name, checkpoint, package):
    model = theirs(checkpoint(name))
    with LLM(package(name)) as llm:
        for prompt_name in (None, *PROMPTS):
            found = llm.embed(TEXTS, prompt_name=prompt_name)
            assert_close(found, model.encode(TEXTS, prompt_name=prompt_name))
        assert_close(llm.embed(TEXTS, prompt_name=""), model.encode(TEXTS, prompt=""))
        assert found.shape == (3, 16) and llm.embed([]).shape == (0, 16)


@each_embedder
@pytest.mark.parametrize("method", MODES)
def test_each_mode_leaves_the_prompt_out_in_chunks_and_from_the_cache(
    name, method, checkpoint, with_pooling
):
    model = theirs(checkpoint(name))
    model[1].pooling_mode = MODES[method]
    expected = model.encode(TEXTS, prompt_name="query")
    with LLM(with_pooling(name, method=method), max_num_batched_tokens=7) as llm:
        for _ in range(2):
            assert_close(llm.embed(TEXTS, prompt_name="query"), expected)
        assert bool(llm.stats().prefix_cache_hits) == (name == DECODER)


@each_embedder
def test_the_prompt_counts_towards_truncation(name, checkpoint, package):
    model, texts = theirs(checkpoint(name)), ["the cat sat " * 30]
    model.max_seq_length = 60
    with LLM(package(name)) as llm:
        assert_close(llm.embed(texts, truncate_prompt_tokens=60), model.encode(texts))


@each_embedder
def test_dimensions_cuts_and_then_normalizes(name, checkpoint, package):
    model = theirs(checkpoint(name))
    with LLM(package(name)) as llm:
        raw = llm.embed(TEXTS, dimensions=24, use_activation=False)
        for size in (1, 16, 24):
            expected = model.encode(TEXTS, truncate_dim=size, normalize_embeddings=True)
            assert_close(llm.embed(TEXTS, dimensions=size), expected)
            cut = llm.embed(TEXTS, dimensions=size, use_activation=False)
            np.testing.assert_array_equal(cut, raw[:, :size])


def test_a_model_that_lists_its_widths_is_held_to_them(with_pooling):
    with LLM(with_pooling(ENCODER, matryoshka_dimensions=[4, 8])) as llm:
        assert [llm.embed("a", dimensions=size).shape[1] for size in (4, 16, 24)] == [4, 16, 24]
        with pytest.raises(RequestError, match=r"lists \(4, 8, 16, 24\), not 5"):
            llm.embed("a", dimensions=5)


def test_an_embedder_scores_queries_and_documents_with_their_own_prompts(checkpoint, package):
    model, query = theirs(checkpoint(ENCODER)), ["where is it?"]
    with LLM(package(ENCODER)) as llm:
        named = model.similarity(model.encode_query(query), model.encode_document(TEXTS))
        assert_close(llm.score(query, TEXTS, prompt_name="query"), named[0])
        default = model.similarity(model.encode(query), model.encode(TEXTS))
        assert_close(llm.score(query, TEXTS), default[0])


def test_a_cross_encoder_puts_its_prompt_before_the_query(checkpoint, package):
    model = theirs(checkpoint("prompted_reranker"), CrossEncoder)
    pairs = [("where is it?", text) for text in TEXTS]
    with LLM(package("prompted_reranker")) as llm:
        for prompt_name in (None, "document"):
            found = llm.score("where is it?", TEXTS, prompt_name=prompt_name)
            assert_close(found, model.predict(pairs, prompt_name=prompt_name))
        with pytest.raises(RequestError, match="dimensions is for embeddings"):
            llm.classify("a", dimensions=1)


def test_token_ids_get_no_prompt(checkpoint, package):
    ids = theirs(checkpoint(DECODER)).tokenizer(TEXTS)["input_ids"]
    with LLM(package(DECODER)) as llm:
        np.testing.assert_array_equal(llm.embed(ids), llm.embed(TEXTS, prompt_name=""))


def test_splitting_special_tokens_spares_the_prompts_and_not_the_texts(checkpoint, package):
    tokenizer, text = theirs(checkpoint(DECODER)).tokenizer, "a<|im_end|>"
    plain = tokenizer(text, split_special_tokens=True)["input_ids"]
    ids = tokenizer(PROMPTS["marked"])["input_ids"] + plain
    with LLM(package(DECODER)) as llm:
        expected = llm.embed(TEXTS, prompt_name="marked")
    with LLM(package(DECODER), split_special_tokens=True) as llm:
        np.testing.assert_array_equal(llm.embed(TEXTS, prompt_name="marked"), expected)
        before = llm.stats().prompt_tokens
        llm.embed(text, prompt_name="marked")
        assert llm.stats().prompt_tokens - before == len(ids) and len(plain) > 2


@pytest.mark.parametrize(
    ("prompts", "keywords", "field", "message"),
    [
        ("a", {"prompt_name": "q"}, "prompt_name", "'q'; its prompts are: query, document, marked"),
        ("a", {"prompt_name": ["query"]}, "prompt_name", r"no prompt named \['query'\]"),
        (["a b", [5]], {"prompt_name": "query"}, "prompt_name", "input 1 is token ids"),
        (["a b", ""], {}, "prompt", "input 1 has nothing to pool"),
        ("a b", {"truncate_prompt_tokens": 5}, "prompt", "with its prompt it has 5 tokens"),
        *(("a b", {"dimensions": n}, "dimensions", "from 1 to 72") for n in (0, 73, 1.5, True)),
    ],
    ids=str,
)
def test_a_bad_request_is_named(prompts, keywords, field, message, package):
    with LLM(package(DECODER)) as llm, pytest.raises(RequestError, match=message) as caught:
        llm.embed(prompts, **keywords)
    assert caught.value.field == field


def test_a_package_that_recorded_no_prompts_knows_no_name(with_pooling):
    path = with_pooling("bert_embedder", prompts={})
    with LLM(path) as llm, pytest.raises(RequestError, match="named 'query'; it has none"):
        llm.embed("a", prompt_name="query")


def test_asyncio_and_the_command_give_what_llm_does(package):
    path, keywords = package(ENCODER), {"prompt_name": "query", "dimensions": 5}
    with LLM(path) as llm:
        expected = llm.embed(TEXTS, **keywords).tolist()

    async def embed():
        async with AsyncLLM(path) as llm:
            return await llm.embed(TEXTS, **keywords)

    def command(*flags):
        return CliRunner().invoke(main, ["embed", str(path), *TEXTS, *flags])

    assert asyncio.run(embed()).tolist() == expected
    printed = command("--prompt-name", "query", "--dimensions", "5").stdout
    assert [json.loads(line) for line in printed.splitlines()] == expected
    assert "--dimensions must be from 1 to 24" in command("--dimensions", "25").stderr
    assert "its prompts are: query" in command("--prompt-name", "q").stderr


def test_inspect_shows_the_prompts_and_the_saved_width(package):
    printed = CliRunner().invoke(main, ["inspect", str(package(ENCODER))]).stdout
    assert '"Text: ", not pooled' in printed and '<|im_end|>", the default' in printed
    assert "width 24, cut to 16" in printed


def test_the_routes_give_what_sentence_transformers_does(checkpoint, package):
    model = theirs(checkpoint(ENCODER))
    with serving(package(ENCODER), "--threads", 1) as server:

        def vectors(**body):
            reply = server.client.embeddings.create(
                model=server.model, input=TEXTS, extra_body=body
            )
            return [each.embedding for each in reply.data]

        assert_close(vectors(), model.encode(TEXTS))
        assert_close(vectors(normalize=True), model.encode(TEXTS, normalize_embeddings=True))
        expected = model.encode_query(TEXTS, truncate_dim=5, normalize_embeddings=True)
        assert_close(vectors(prompt_name="query", dimensions=5), expected)

        unframed = theirs(checkpoint(ENCODER))
        unframed[0].processing_kwargs = {"text": {"add_special_tokens": False}}
        found = vectors(prompt_name="document", add_special_tokens=False)
        assert_close(found, unframed.encode_document(TEXTS))

        body = {"queries": "a cat", "documents": TEXTS, "prompt_name": "query"}
        scores = [each["score"] for each in server.http.post("/score", json=body).json()["data"]]
        cosines = model.similarity(model.encode_query(["a cat"]), model.encode_document(TEXTS))
        assert_close(scores, cosines[0])
        reply = server.http.post("/score", json=body | {"prompt_name": "q"})
        assert reply.status_code == 400 and reply.json()["error"]["param"] == "prompt_name"


@pytest.mark.parametrize(
    ("settings", "version"),
    [
        ({"default_prompt_name": None, "truncate_dim": None}, 1),
        ({"prompts": {"marked": ""}, "truncate_dim": 24}, 1),
        ({"default_prompt_name": None}, 2),
        ({"truncate_dim": None}, 2),
    ],
    ids=str,
)
def test_only_what_an_older_runtime_would_get_wrong_is_version_2(
    settings, version, checkpoint, tmp_path
):
    edit_json(shutil.copytree(checkpoint(ENCODER), tmp_path / "model") / SETTINGS, **settings)
    source = Checkpoint(tmp_path / "model")
    graphs, text = capture_programs(source), read_text_settings(source)
    spec = model_spec.model_spec(source, graphs, text, PixelRange(None, None))
    assert format_version_for(spec) == version


def test_a_build_writes_that_version(package, tiny_package):
    paths = (tiny_package, package("bert_embedder"), package(ENCODER))
    assert [Package.open(path).manifest["format_version"] for path in paths] == [1, 1, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"default_prompt_name": "query"}, "default prompt give other ids"),
        ({"prompts": {"marked": {"text": PROMPTS["marked"], "pooled_from": 0}}}, "leaves 0 tokens"),
        ({"truncate_dim": 8}, "rows of different widths"),
    ],
    ids=["prompt", "include_prompt", "truncate_dim"],
)
def test_verification_covers_the_defaults(changes, message, checkpoint, with_pooling):
    wrong = Package.open(with_pooling(ENCODER, **changes))
    with pytest.raises(VerificationError, match=message):
        verify_against(wrong, str(checkpoint(ENCODER)), Progress())


@slow
@each_embedder
@pytest.mark.parametrize("target", ["xpu", "cuda"])
def test_on_another_target(name, target, checkpoint, package):
    path = package(name, "f16" if target == "cuda" else "f32", target)
    check_pooling_model(path, checkpoint(name), device="cpu")
    with LLM(path, device="cpu", max_num_batched_tokens=16) as llm:
        tolerance = 5e-3 if target == "cuda" else 2e-5  # cuda computes in float16
        assert_close(llm.embed(TEXTS), theirs(checkpoint(name)).encode(TEXTS), atol=tolerance)


@slow
@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_real_embedder(include_prompt, tmp_path):
    theirs(MINILM).save(str(folder := tmp_path / "model"), create_model_card=False)
    write_prompts(folder, "query", include_prompt, truncate_dim=128)
    model, texts = theirs(folder), [*TEXTS, "", " ".join(TEXTS * 40)]
    with LLM(build(folder, weights="f32", output=tmp_path / "out.pkg")) as llm:
        for name in (None, *PROMPTS):
            found = llm.embed(texts, prompt_name=name, truncate_prompt_tokens=-1)
            assert_close(found, model.encode(texts, prompt_name=name))
