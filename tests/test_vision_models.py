"""Whole vision packages against transformers."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from aotpack.builder import build
from aotpack.runtime import LLM, EngineError
from aotpack.runtime.package import Package
from support.pictures import asking_about, blue_circle, data_url, garden_sign, noise, user
from support.reference import SMOLVLM, assert_chat_equals_transformers
from support.reference import VISION_PARAMS as PARAMS
from support.server import serving
from support.vision_checkpoints import QWEN_VL, VISION_MODELS

PUBLISHED = Path(__file__).parents[2] / "shared" / "checkpoints"
RED, BLUE = (Image.new("RGB", (112, 56), colour) for colour in ("red", "blue"))


@pytest.mark.parametrize("name", VISION_MODELS)
def test_f32_equals_transformers_with_no_image_one_and_several(name, checkpoint, package):
    cell = 32 if name.startswith("qwen3") else 28
    conversations = [
        user("No image."),
        user(noise(3 * cell, 2 * cell), "A grid of 4x6 patches."),
        user("Two:", noise(2 * cell, 5 * cell), "and", noise(170, 100), "of other sizes."),
        [*user(noise(1, 1), noise(3, 1)), {**user("Dots.")[0], "role": "assistant"}, *user(RED)],
    ]
    with LLM(package(name)) as llm:
        results = llm.chat(conversations, PARAMS)
    for result, messages in zip(results, conversations, strict=True):
        assert_chat_equals_transformers(result, checkpoint(name), messages)


@pytest.mark.parametrize("name", VISION_MODELS)
def test_an_image_between_texts_may_be_cut_anywhere(name, checkpoint, package):
    messages = user("Before", noise(112, 56), "and after.")
    results = []
    for budget in (1, 5, 512):
        with LLM(package(name), max_num_batched_tokens=budget) as llm:
            results += llm.chat(messages, PARAMS)
    assert results[0] == results[1] == results[2]
    assert_chat_equals_transformers(results[0], checkpoint(name), messages)


@pytest.mark.parametrize(
    ("name", "weights"), [("qwen2_5_vl", "bf16"), *((n, "int8") for n in VISION_MODELS)]
)
def test_verification_includes_an_image_in_every_format(name, weights, package):
    assert (
        Package.open(package(name, weights)).manifest["verification"]["image"]["kl_divergence"]
        < 0.05
    )


def cold(path, conversations):
    with LLM(path, enable_prefix_caching=False, max_num_seqs=1) as llm:
        return [
            llm.chat(m, PARAMS, cache_salt=str(i))[0].outputs for i, m in enumerate(conversations)
        ]


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl", "smolvlm"])
def test_the_caches_tell_images_apart(name, package):
    pixels = np.asarray(noise(224, 448))
    tall, wide = Image.fromarray(pixels), Image.fromarray(pixels.reshape(224, 448, 3))
    images = (RED, BLUE, RED, tall, wide, BLUE.transpose(Image.Transpose.ROTATE_90))
    conversations = [
        user("The same long text each time.", image, "What is it?") for image in images
    ]
    with LLM(package(name, "int8")) as llm:
        results = [llm.chat(messages, PARAMS)[0] for messages in conversations]
    assert [result.outputs for result in results] == cold(package(name, "int8"), conversations)
    assert 0 < results[1].num_cached_tokens < results[2].num_cached_tokens


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl_moe"])
def test_a_hit_may_end_inside_an_image(name, package):
    path, picture = package(name, "int8"), noise(230, 230)
    conversations = [user(picture, "What?"), user(picture, "Why?")]
    with LLM(path) as llm:
        results = [llm.chat(messages, PARAMS)[0] for messages in conversations]
        assert llm.stats().encoded_images == 1
    image_token = Package.open(path).manifest["model"]["vision"]["token_id"]
    hit = results[1].num_cached_tokens
    assert results[1].prompt_token_ids[hit - 1 : hit + 1] == [image_token] * 2
    assert [result.outputs for result in results] == cold(path, conversations)


def test_a_follow_up_does_not_encode_its_image_again_even_with_no_prefix_cache(package):
    messages = user(RED, "What is it?")
    with LLM(package("qwen3_vl"), enable_prefix_caching=False) as llm:
        answer = {"role": "assistant", "content": llm.chat(messages, PARAMS)[0].text}
        llm.chat([*messages, answer, *user("Are you sure?")], PARAMS)
        assert llm.stats().encoded_images == 1


def test_requests_with_images_survive_preemption(package):
    path = package("qwen3_vl", "int8")
    conversations = [user(noise(96, 64, seed), "x" * seed) for seed in range(16)]
    block_bytes = Package.open(path).manifest["target_settings"]["block_bytes"]
    with LLM(path, kv_cache_memory=9 * block_bytes, max_num_batched_tokens=20) as llm:
        results = llm.chat(conversations, PARAMS)
        assert llm.stats().preemptions
    assert [result.outputs for result in results] == cold(path, conversations)


def test_an_image_that_cannot_be_encoded_fails_only_its_request(package, monkeypatch):
    with LLM(package("qwen3_vl")) as llm:
        executor = llm._frontend.engine.executor
        with monkeypatch.context() as patch:
            run = executor.run
            patch.setattr(
                executor,
                "run",
                lambda name, x, pause: run(name, x | {"cu_seqlens": [[0], [1]]}, pause),
            )
            with pytest.raises(EngineError, match="vision"):
                llm.chat(user(RED), PARAMS)
        assert llm.chat(user(RED), PARAMS)[0].finish_reason == "length"


def test_pixel_limits_come_from_the_request_or_the_run_or_the_build(checkpoint, tmp_path):
    source, messages = checkpoint("qwen2_vl"), user(noise(300, 200))
    path = build(source, weights="f32", output=tmp_path / "a.pkg", max_pixels=20000, verify=False)
    for run, request, (least, most) in [
        ({}, {}, (3136, 20000)),
        ({"max_pixels": 9000}, {}, (3136, 9000)),
        ({"max_pixels": 9000}, {"min_pixels": 90000, "max_pixels": 120000}, (90000, 120000)),
    ]:
        with LLM(path, **run) as llm:
            (result,) = llm.chat(messages, PARAMS, mm_processor_kwargs=request)
        size = {"shortest_edge": least, "longest_edge": most}
        assert_chat_equals_transformers(result, source, messages, size=size)


@pytest.mark.slow
def test_smolvlm_reads_text_and_names_a_colour_through_the_openai_client(package):
    with serving(package(SMOLVLM, "int8"), "--max-pixels", "262144") as server:

        def ask(picture, question):
            reply = server.client.chat.completions.create(
                model=server.client.models.list().data[0].id,
                messages=asking_about(data_url(picture), question),
                temperature=0,
                max_tokens=20,
            )
            return reply.choices[0].message.content.lower()

        assert "garden" in ask(garden_sign(), "What word is written in the image?")
        assert "blue" in ask(blue_circle(), "What colour is the circle?")


@pytest.mark.slow
def test_smolvlm_equals_transformers_in_f32(package):
    messages = user(noise(64, 14).resize((900, 200)), "What is this?")
    with LLM(package(SMOLVLM)) as llm:
        assert_chat_equals_transformers(llm.chat(messages, PARAMS)[0], SMOLVLM, messages)


@pytest.mark.slow
@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="it needs copies of Qwen's published configs")
@pytest.mark.parametrize("family", ["qwen2", "qwen3", *QWEN_VL, "qwen3_5"])
def test_checkpoints_in_qwens_published_form(family, tmp_path):
    def script(name, *arguments):
        command = [sys.executable, PUBLISHED / name, *arguments]
        return subprocess.run(command, check=True, capture_output=True).stdout

    script("make_checkpoint.py", family, tmp_path / "model")
    files = [tmp_path / "a.png", tmp_path / "b.png"]
    noise(170, 100).save(files[0])
    noise(90, 260).save(files[1])
    with LLM(build(tmp_path / "model", weights="f32", output=tmp_path / "a.pkg")) as llm:
        for count in range(1 if family in ("qwen2", "qwen3") else 3):
            flags = [word for file in files[:count] for word in ("--image", file)]
            printed = script(
                "reference.py", tmp_path / "model", "--prompt=Hello", "--tokens=8", *flags
            )
            expected, (result,) = (
                json.loads(printed),
                llm.chat(user(*files[:count], "Hello"), PARAMS),
            )
            assert result.prompt_token_ids == expected["prompt_token_ids"]
            assert result.token_ids == expected["token_ids"]
            np.testing.assert_allclose(result.logprobs, expected["logprobs"], atol=2e-4)
