"""Embedders and rerankers of pictures, against sentence-transformers and transformers."""

import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from filelock import FileLock

from aotpack.builder import Progress, build
from aotpack.builder.errors import BuildError, VerificationError
from aotpack.builder.verify.again import verify_against
from aotpack.cli.main import main
from aotpack.runtime import LLM, AsyncLLM, RequestError
from aotpack.runtime.package import Package
from support import c_library, clips, family_checkpoints, reference
from support.checkpoints import edit_tensors
from support.pictures import data_url, noise, saved, user
from support.pooling_checkpoints import edit_json
from support.retrieval_checkpoints import (
    INSTRUCTION,
    sentence_model,
    with_start_token,
    write_retrieval_model,
)
from support.server import send_only, serving, wait_until

_LOGITS = {"method": "forward", "method_output_name": "logits"}
WIDE, TALL = noise(160, 64), noise(96, 200, seed=1)
# As sentence-transformers takes them.
INPUTS = ["a red cat", WIDE, {"image": TALL, "text": "on a mat"}, "rain in the night " * 9, TALL]


def ours(given, as_url=False):
    if isinstance(given, str):
        return given
    values = given.values() if isinstance(given, dict) else [given]
    if as_url:
        values = [x if isinstance(x, str) else image_part(x) for x in values]
    return {"content": user(*values)[0]["content"]}


def image_part(image):
    return {"type": "image_url", "image_url": {"url": data_url(image)}}


def assert_close(results, expected):
    np.testing.assert_allclose(results, expected, atol=2e-5)


def post(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def embedded(server, **body):
    return [each["embedding"] for each in post(server, "/v1/embeddings", **body)["data"]]


@pytest.fixture(scope="module")
def built(store):
    """built(name) is the checkpoint's folder and its package."""

    def get(name, weights="f32", target="cpu"):
        folder, path = store / name, store / f"{name}-{weights}-{target}.pkg"
        with FileLock(store / f"{name}.lock"):
            if not folder.exists():
                write_retrieval_model(name, store / f"{name}.partial").rename(folder)
            if not path.exists():
                build(folder, weights=weights, target=target, output=path)
        return folder, path

    return get


@pytest.fixture(scope="module")
def embedder(built):
    folder, path = built("vl_embedder")
    with LLM(path) as llm:
        yield llm, sentence_model(folder)


@pytest.fixture(scope="module")
def server(built):
    with serving(built("vl_embedder")[1], "--threads", 1, "--image-memory", "8M") as running:
        yield running


def test_texts_and_pictures_equal_sentence_transformers(embedder, built):
    (llm, theirs), inputs = embedder, list(map(ours, INPUTS))
    expected = theirs.encode(INPUTS)
    assert_close(llm.embed(inputs), expected)
    assert_close(llm.embed(inputs, prompt_name="query"), theirs.encode_query(INPUTS))
    assert_close(llm.embed(inputs, instruction="Look."), theirs.encode(INPUTS, prompt="Look."))
    query = theirs.encode("cats", prompt="Look.")
    assert_close(llm.score("cats", inputs, instruction="Look."), expected @ query)
    assert Package.open(built("vl_embedder")[1]).manifest["format_version"] == 2

    with LLM(built("vl_embedder")[1], max_num_batched_tokens=7) as chunked:
        assert_close(chunked.embed(inputs[2]), expected[2:3])
        cold = chunked.stats().prefix_cache_hits
        assert_close(chunked.embed(inputs[2]), expected[2:3])
        assert chunked.stats().prefix_cache_hits >= cold + 48  # which reaches past the picture
        assert_close(chunked.embed(inputs), expected)


def test_truncation_keeps_the_templates_ending_and_whole_pictures(embedder):
    (llm, theirs), texts = embedder, [INPUTS[3], "a"]
    cut = theirs.encode(texts, processing_kwargs={"text": {"max_length": 70}})
    assert np.abs(cut[0] - theirs.encode(texts[0])).max() > 1e-3
    assert_close(llm.embed(texts, truncate_prompt_tokens=70), cut)

    short, long = ({"image": WIDE, "text": text} for text in ("rain in", INPUTS[3]))
    length = theirs.preprocess([short], prompt=INSTRUCTION)["input_ids"].shape[1]
    assert_close(llm.embed(ours(long), truncate_prompt_tokens=length), theirs.encode([short]))
    with pytest.raises(RequestError, match=r"input 1: .*room for its images") as refusal:
        llm.embed(["a", ours(TALL)], truncate_prompt_tokens=45)
    assert refusal.value.index == 1


def test_the_server_truncates_as_python_does(embedder, server):
    many = [{"role": "user", "content": text} for text in ["rain " * 190, *[""] * 80]]
    long = user(*["rain " * 7200] * 3)
    for messages in (many, long, [*long, *many]):
        expected = embedder[0].embed(messages, truncate_prompt_tokens=-1)
        assert_close(embedded(server, messages=messages, truncate_prompt_tokens=-1), expected)


@pytest.mark.parametrize(
    "name", ["add_special_tokens", "chat_template_kwargs", "mm_processor_kwargs"]
)
def test_a_keyword_of_the_wrong_kind_is_named(name, embedder):
    with pytest.raises(RequestError, match=f"{name} must be"):
        embedder[0].embed("a", **{name: "no"})


def test_messages_are_taken_as_vllm_takes_them(embedder, server):
    llm, theirs = embedder
    messages = [{"role": "system", "content": INSTRUCTION}, *user(image_part(TALL), "on a mat")]
    expected = theirs.encode(INPUTS[2:3])
    open_turn = [*messages, {"role": "assistant", "content": [{"type": "text", "text": ""}]}]
    ended = {"add_special_tokens": True}
    assert_close(
        embedded(server, messages=open_turn, continue_final_message=True, **ended), expected
    )
    twice = embedded(server, input=[messages] * 2, add_generation_prompt=True, **ended)
    assert_close(twice, expected.repeat(2, axis=0))

    # Nothing is added unasked.
    reply = post(server, "/v1/embeddings", messages=messages)
    tokens = post(server, "/tokenize", messages=messages, add_generation_prompt=False)["count"]
    assert reply["usage"]["prompt_tokens"] == tokens
    assert_close([reply["data"][0]["embedding"]], llm.embed(messages))
    small = {"mm_processor_kwargs": {"max_pixels": 4096}}
    assert (
        post(server, "/v1/embeddings", messages=messages, **small)["usage"]["prompt_tokens"]
        < tokens
    )


def test_the_routes_take_pictures_beside_texts(embedder, server):
    theirs, documents = embedder[1], [ours(x, as_url=True) for x in INPUTS]
    expected = theirs.encode(INPUTS)
    assert_close(embedded(server, input=documents), expected)
    scores = post(server, "/score", queries=documents[1], documents=documents)["data"]
    assert_close([each["score"] for each in scores], expected @ expected[1])
    (best,) = post(server, "/v1/rerank", query=documents[2], documents=documents, top_n=1)[
        "results"
    ]
    assert (best["index"], best["document"]) == (2, {"multi_modal": documents[2]["content"]})
    long = embedded(server, input=["cat " * 40_000, "cat " * 50], truncate_prompt_tokens=60)
    assert long[0] == long[1]


BROKEN = {"content": [{"type": "image_url", "image_url": {"url": data_url(b"no picture")}}]}


@pytest.mark.parametrize(
    ("path", "body", "field", "words"),
    [
        ("/v1/embeddings", {}, "input", "either input or messages"),
        ("/v1/embeddings", {"input": "a", "messages": user("a")}, "input", "either input or"),
        (
            "/v1/embeddings",
            {"messages": user("a"), "prompt_name": "query"},
            "prompt_name",
            "system",
        ),
        (
            "/v1/embeddings",
            {"messages": user(*BROKEN["content"])},
            "messages[0].content[0]",
            "image",
        ),
        ("/v1/embeddings", {"input": [5, 6], "instruction": "a"}, "instruction", "chat template"),
        ("/v1/embeddings", {"input": "a " * 2000}, "input", "input 0 is too long"),
        (
            "/v1/embeddings",
            {"input": {"content": [{"type": "audio"}]}},
            "input",
            "input 0: content[0]",
        ),
        (
            "/v1/rerank",
            {"query": ours(TALL, True), "documents": [ours(WIDE, True), BROKEN]},
            "documents",
            "document 1: cannot use the image content[0]",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_names_its_fault_and_keeps_no_memory(path, body, field, words, server):
    reply = server.http.post(path, json=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, field) and words in error["message"]
    wait_until(lambda: server.is_idle() and not server.metric("aotpack:image_memory_bytes"))


def test_the_command_takes_pictures(embedder, built, tmp_path):
    (tmp_path / "a.png").write_bytes(saved(WIDE))
    arguments = ["embed", str(built("vl_embedder")[1]), "a red cat", "--image"]
    result = CliRunner().invoke(main, [*arguments, str(tmp_path / "a.png")])
    assert_close(list(map(json.loads, result.stdout.splitlines())), embedder[1].encode(INPUTS[:2]))
    result = CliRunner().invoke(main, [*arguments, str(tmp_path / "b.png")])
    assert result.exit_code == 1 and "b.png: " in result.stderr


def test_a_reranker_equals_sentence_transformers(built):
    folder, path = built("vl_reranker")
    theirs, documents = sentence_model(folder), list(map(ours, INPUTS))
    with LLM(path, max_num_batched_tokens=19) as llm:
        for query in ("a cat", WIDE):
            expected = theirs.predict([(query, document) for document in INPUTS])
            np.testing.assert_allclose(llm.score(ours(query), documents), expected, atol=2e-4)
        assert llm.stats().prefix_cache_hits


@pytest.mark.slow
def test_a_reranker_is_served_and_awaited(built):
    folder, path = built("vl_reranker")
    expected = sentence_model(folder).predict([(WIDE, x) for x in INPUTS], prompt="Look.")
    query, *documents = (ours(x, as_url=True) for x in (WIDE, *INPUTS))
    with serving(path, "--threads", 1) as server:
        for asked in ({"instruction": "Look."}, {"chat_template_kwargs": {"instruction": "Look."}}):
            data = post(server, "/score", queries=query, documents=documents, **asked)["data"]
            np.testing.assert_allclose([x["score"] for x in data], expected, atol=2e-4)

    async def score():
        async with AsyncLLM(path) as llm:
            return await llm.score(query, documents, chat_template_kwargs={"instruction": "Look."})

    np.testing.assert_allclose(asyncio.run(score()), expected, atol=2e-4)


@pytest.mark.slow
def test_a_request_may_have_more_pictures_than_the_budget_holds(built):
    path = built("vl_embedder")[1]
    pictures = [ours(noise(320, 320, seed), as_url=True) for seed in range(24)]
    with LLM(path) as llm:
        expected = llm.embed(pictures)
    # One takes 3.7 MB to decode, so the small budget is full while another is kept.
    for budget in ("4M", "64M"):
        with serving(path, "--threads", 1, "--image-memory", budget) as server:
            np.testing.assert_array_equal(embedded(server, input=pictures), expected)
            if budget == "64M":
                with ThreadPoolExecutor() as clients:
                    replies = [clients.submit(embedded, server, input=pictures) for _ in range(3)]
                for reply in replies:
                    np.testing.assert_array_equal(reply.result(), expected)
            done = server.metric("vllm:request_success_total", finished_reason="stop")
            with send_only(server, {"input": pictures * 5}, "/v1/embeddings"):
                wait_until(lambda: server.metric("aotpack:image_memory_bytes"))
            wait_until(lambda: server.is_idle() and not server.metric("aotpack:image_memory_bytes"))
            assert server.metric("vllm:request_success_total", finished_reason="stop") < done + 120


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vl_embedder", "vl_reranker"])
def test_pages_and_videos_pass_through_the_template(name, built, tmp_path):
    pages = {"image": saved(WIDE.copy(), "TIFF", save_all=True, append_images=[TALL.copy()])}
    clip = clips.encoded(clips.moving_circle(8, 64, 64))
    other = clips.encoded(clips.moving_circle(8, 64, 64, "red"))
    inputs = [pages, {"a": WIDE, "b": TALL}, *({"video": clips.video(x)} for x in (clip, other))]
    with LLM(built(name)[1]) as llm:
        scores = llm.score("a ball", list(map(ours, inputs)))
    assert scores[0] == scores[1] and scores[2] != scores[3]


@pytest.mark.slow
def test_a_text_reranker_in_the_same_form_equals_sentence_transformers(built):
    folder, path = built("text_reranker")
    texts = [x for x in INPUTS if isinstance(x, str)]
    expected = sentence_model(folder).predict([("a cat", text) for text in texts])
    with LLM(path) as llm:
        np.testing.assert_allclose(llm.score("a cat", texts), expected, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vl_embedder", "vl_reranker"])
def test_the_text_half_gives_the_same_for_texts(name, built, tmp_path):
    folder, path = built(name)
    build(folder, weights="f32", output=tmp_path / "text.pkg", language_model_only=True)
    with LLM(path) as whole, LLM(tmp_path / "text.pkg") as half:
        assert_close(half.score("a cat", ["a", "b c"]), whole.score("a cat", ["a", "b c"]))


@pytest.mark.slow
def test_a_start_token_moves_the_picture_and_its_positions(built, tmp_path):
    folder = with_start_token(shutil.copytree(built("vl_embedder")[0], tmp_path / "model"))
    with LLM(build(folder, weights="f32", output=tmp_path / "a.pkg")) as llm:
        assert_close(llm.embed(list(map(ours, INPUTS))), sentence_model(folder).encode(INPUTS))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vl_embedder", "vl_reranker"])
def test_an_accelerators_check_route_equals_sentence_transformers(name, built):
    folder, path = built(name, "f32", "xpu")
    theirs = sentence_model(folder)
    if name == "vl_embedder":
        expected = theirs.encode(INPUTS) @ theirs.encode("a cat")
    else:
        expected = theirs.predict([("a cat", document) for document in INPUTS])
    with LLM(path, device="cpu", max_num_batched_tokens=32) as llm:
        for _ in range(2):
            scores = llm.score("a cat", list(map(ours, INPUTS)))
            np.testing.assert_allclose(scores, expected, atol=2e-4)
        assert llm.stats().prefix_cache_hits


@pytest.mark.slow
@pytest.mark.parametrize(("name", "weights"), [("vl_embedder", "int4"), ("vl_reranker", "int8")])
def test_rounded_packages_verify_again_and_only_with_their_own_tower(
    name, weights, built, tmp_path
):
    folder, path = built(name, weights)
    assert verify_against(Package.open(path), str(folder), Progress())["verified"]

    def spoil(tensors):
        tensors["model.visual.merger.linear_fc2.weight"].neg_()

    other = edit_tensors(shutil.copytree(folder, tmp_path / "other"), spoil)
    with pytest.raises(VerificationError, match="verification failed"):
        verify_against(Package.open(path), str(other), Progress())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen2_vl", "qwen2_5_vl", "qwen3_5", "smolvlm", *family_checkpoints.FAMILY_MODELS]
)
def test_any_vision_model_converts_to_an_embedder(name, checkpoint, tmp_path):
    is_family = name in family_checkpoints.FAMILY_MODELS
    folder, processed = checkpoint(name), (family_checkpoints if is_family else reference).processed
    warnings = []
    progress = type("Noting", (Progress,), {"warn": lambda _, text: warnings.append(text)})()
    path = build(
        folder, weights="f32", convert="embed", output=tmp_path / "a.pkg", progress=progress
    )
    assert not warnings
    conversations, expected = [user("a red cat"), user(TALL, "on a mat")], []
    for messages in conversations:
        ids, inputs = processed(folder, messages)
        with torch.no_grad():
            rows = reference.load(folder).base_model(torch.tensor([ids]), **inputs)[0][0]
        expected.append(rows[-1] / rows[-1].norm())
    with LLM(path) as llm:
        assert_close(llm.embed(["a red cat", ours(INPUTS[2])]), torch.stack(expected))


@pytest.mark.slow
def test_a_vision_model_with_no_template_embeds_its_parts_as_they_come(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("smolvlm"), tmp_path / "model")
    (folder / "chat_template.json").unlink()
    edit_json(folder / "tokenizer_config.json", truncation_side="left")  # as published
    ids = transformers.AutoTokenizer.from_pretrained(folder)("a cat")["input_ids"]
    with LLM(build(folder, weights="f32", convert="embed", output=tmp_path / "a.pkg")) as llm:
        text, raw, wide, tall = llm.embed(["a cat", ids, ours(WIDE), ours(TALL)])
    assert (text == raw).all() and (wide != tall).any()


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        (
            "sentence_bert_config.json",
            {"modality_config": {"text": _LOGITS, "image": _LOGITS}},
            "modality_config",
        ),
        ("1_LogitScore/config.json", {"true_token_id": 475}, "names the token 475"),
        ("1_LogitScore/config.json", {"true_token_id": "yes"}, "must give true_token_id"),
        (
            "sentence_bert_config.json",
            {"processing_kwargs": {"image": {"a": 1}}},
            "processing_kwargs",
        ),
        (
            "sentence_bert_config.json",
            {"processing_kwargs": {"chat_template": {"max_length": 9}}},
            "max_length",
        ),
        (
            "sentence_bert_config.json",
            {"processing_kwargs": {"chat_template": {"chat_template": "other"}}},
            "other.jinja",
        ),
        (
            "sentence_bert_config.json",
            {"processing_kwargs": {"chat_template": {"chat_template": "{{ 1 }}"}}},
            "does not write a query",
        ),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_reranker_that_cannot_be_followed_is_refused(file, changes, message, built, tmp_path):
    folder = shutil.copytree(built("vl_reranker")[0], tmp_path / "model")
    edit_json(folder / file, **changes)
    with pytest.raises(BuildError, match=message):
        build(folder, output=tmp_path / "a.pkg")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vl_embedder", "vl_reranker"])
def test_the_c_library_refuses_what_needs_the_template(built, tmp_path, name):
    c_library.unpack(built(name)[1], tmp_path / "files")
    with pytest.raises(c_library.LibraryError, match="chat template"):
        c_library.Model(tmp_path / "files")
