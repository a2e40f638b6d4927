"""Image preparation against each family's own processor, and the requests that it refuses."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from PIL.PngImagePlugin import PngImageFile

from aotpack.runtime import LLM, EngineError, OptionError, RequestError, SamplingParams
from aotpack.runtime.inputs.images import picture
from aotpack.runtime.inputs.images import prompts as image_prompts
from aotpack.runtime.inputs.prompts import InputProcessor
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from support import reference
from support.pictures import asking_about, data_url, noise, saved, user
from support.reference import SMOLVLM
from support.server import serving

SIZES = [(100, 170), (170, 100), (1, 1), (3, 1), (42, 70), (10, 900), (700, 650)]


def maker_of(path):
    return InputProcessor(Package.open(path), EngineOptions())


@pytest.mark.parametrize(
    "name", ["qwen2_5_vl", "qwen3_vl", "smolvlm", pytest.param(SMOLVLM, marks=pytest.mark.slow)]
)
def test_ids_and_pixels_equal_the_processors(name, checkpoint, package):
    maker = maker_of(package(name, "int8"))
    for size in SIZES[:1] if name == SMOLVLM else SIZES:
        messages = user("a", noise(*size), "b")
        prompt, (ids, expected) = (
            maker.from_messages(messages),
            reference.processed(checkpoint(name), messages),
        )
        assert prompt.token_ids == ids, size
        inputs = [image.tower_inputs() for image in prompt.images]
        if name.startswith("qwen"):
            _, down, across = expected["image_grid_thw"][0].tolist()
            (rows, columns), (ours,) = inputs[0]["positions"].T, inputs
            places = (rows // 2 * (across // 2) + columns // 2) * 4 + rows % 2 * 2 + columns % 2
            assert len(places) == down * across
            assert np.array_equal(ours["patches"], expected["pixel_values"].numpy()[places]), size
        else:
            for ours, tile in zip(inputs, expected["pixel_values"][0], strict=True):
                side = round((ours["patches"].shape[1] / 3) ** 0.5)
                cut = tile.unfold(1, side, side).unfold(2, side, side).permute(1, 2, 0, 3, 4)
                theirs = cut.flatten(2).flatten(0, 1).numpy()[ours["position_ids"][:, 0]]
                assert np.array_equal(ours["patches"], theirs), size


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        (user(noise(1, 900)), {}, "aspect ratio"),
        (user(b"text"), {}, r"messages\[0\]\.content\[0\]: it is not an image"),
        (user(*[b""] * 65), {}, "65 images, and the limit is 64"),
        (user(*[noise(512, 512)] * 4), {}, "too long"),
        (user(noise(9, 9), "<|image_pad|>"), {}, "no text may hold it"),
        ([{"role": "user", "content": [{"type": "video_url"}]}], {}, "it has no URL"),
        (user(noise(9, 9)), {"min_pixels": 10**12}, "min_pixels must be"),
        (user(noise(9, 9)), {"min_pixels": 9, "max_pixels": 8}, "above max_pixels"),
        (user(noise(9, 9)), {"crop": 2}, "'crop'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_that_cannot_be_served_says_why(messages, options, message, package):
    with pytest.raises(RequestError, match=message):
        maker_of(package("qwen3_vl")).from_messages(messages, None, options)


def test_a_slow_image_is_told_unless_its_size_was_chosen(package, caplog, monkeypatch):
    monkeypatch.setattr(image_prompts, "_MANY_TOKENS", 8)
    path, messages = package("qwen3_vl"), user(noise(128, 128))
    InputProcessor(Package.open(path), EngineOptions(max_pixels=20000)).from_messages(messages)
    maker_of(path).from_messages(messages, None, {"max_pixels": 20000})
    assert not caplog.messages
    maker_of(path).from_messages(messages)
    assert "16 tokens" in caplog.text and "--max-pixels 1000000" in caplog.text


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl"])
def test_plain_text_reaches_a_template_that_knows_only_parts(name, package):
    maker = maker_of(package(name))
    plain = maker.from_messages([{"role": "user", "content": "Hello"}])
    assert plain.token_ids == maker.from_messages(user("Hello")).token_ids


def test_the_engine_keeps_stepping_while_an_image_is_decoded(package, monkeypatch):
    decoding, may_finish, decode = threading.Event(), threading.Event(), picture.decode

    def slowly(data, page):
        decoding.set()
        assert may_finish.wait(60)
        return decode(data, page)

    monkeypatch.setattr(picture, "decode", slowly)
    params = SamplingParams(max_tokens=3, ignore_eos=True)
    with LLM(package("qwen3_vl")) as llm, ThreadPoolExecutor() as threads:
        pending = threads.submit(llm.chat, user(saved(noise(9, 9))), params)
        assert decoding.wait(60) and llm.generate("a", params)
        may_finish.set()
        assert len(pending.result()[0].token_ids) == 3


def test_the_server_refuses_a_bad_image_and_answers_the_rest(package, tmp_path):
    noise(40, 40).save(tmp_path / "a.png")
    cases = {
        data_url(noise(1, 1)): 200,
        data_url(noise(1, 900)): 400,
        data_url(b"text"): 400,
        (tmp_path / "a.png").as_uri(): 200,
        (tmp_path.parent / "a.png").as_uri(): 400,
        str(tmp_path / "a.png"): 400,
    }
    with serving(package("qwen3_vl"), "--allowed-local-media-path", str(tmp_path)) as server:
        model = server.client.models.list().data[0].id

        def status(url):
            body = {"model": model, "messages": asking_about(url), "max_tokens": 4}
            return httpx.post(
                f"{server.url}/v1/chat/completions", json=body, timeout=60
            ).status_code

        with ThreadPoolExecutor(len(cases)) as threads:
            assert list(threads.map(status, cases)) == list(cases.values())
        assert status(f"{server.url}/health") == 400


@pytest.mark.parametrize(("name", "limit", "most"), [("qwen3_vl", 65536, 64), ("smolvlm", 4096, 4)])
def test_no_request_can_raise_the_limit_on_pixels(name, limit, most, package):
    maker = InputProcessor(Package.open(package(name)), EngineOptions(limit_pixels_per_image=limit))
    for size in [(128, 96), (1000, 700)]:
        for options in ({}, {"max_pixels": 16_000_000}, {"min_pixels": limit}):
            prompt = maker.from_messages(user(noise(*size)), None, options)
            assert 0 < sum(image.end - image.start for image in prompt.images) <= most
    with pytest.raises(RequestError, match=f"above --limit-pixels-per-image {limit}"):
        maker.from_messages(user(noise(128, 96)), None, {"min_pixels": 16_000_000})


@pytest.mark.parametrize("limits", [{"image": 2, "video": 0}, {"image": {"count": 2, "width": 9}}])
def test_the_limit_on_images_takes_vllms_forms(limits, package):
    maker = InputProcessor(
        Package.open(package("qwen3_vl")), EngineOptions(limit_mm_per_prompt=limits)
    )
    assert len(maker.from_messages(user(*[noise(9, 9)] * 2)).images) == 2
    with pytest.raises(RequestError, match=r"3 images, and the limit is 2 \(--limit-mm"):
        maker.from_messages(user(*[noise(9, 9)] * 3))


@pytest.mark.parametrize("limits", [2, {"images": 2}, {"image": -1}, {"image": "2"}])
def test_a_limit_on_images_that_makes_no_sense_is_refused(limits):
    with pytest.raises(OptionError, match="--limit-mm-per-prompt"):
        EngineOptions(limit_mm_per_prompt=limits)


def test_images_too_long_for_the_context_are_refused_before_any_is_decoded(package, monkeypatch):
    monkeypatch.setattr(PngImageFile, "load", None)
    with pytest.raises(RequestError, match="maximum context length is 1024") as raised:
        maker_of(package("qwen3_vl")).from_messages(user(*[saved(noise(512, 512))] * 4))
    assert raised.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("load", MemoryError()),
        ("load", OSError("out of memory when reading image file")),
        ("resize", MemoryError()),
    ],
)
def test_running_out_of_memory_is_not_blamed_on_the_image(error, step, package, monkeypatch):
    def fail(*_):
        raise error

    messages = user(saved(noise(9, 9)))
    monkeypatch.setattr(PngImageFile, step, fail)
    with pytest.raises(EngineError, match="not enough memory"):
        maker_of(package("qwen3_vl")).from_messages(messages)
