"""Chats about pictures and clips from C, against the Python runtime."""

import ctypes

import numpy as np
import pytest
from PIL import Image

from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.package import Package
from support.c_library import (
    LibraryError,
    Model,
    ShouldCancel,
    Status,
    c_image,
    c_message,
    c_prompt,
)
from support.clips import LOSSLESS, encoded, noisy_frames, video
from support.pictures import noise, user

slow = pytest.mark.slow
QWEN_VL = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"]
OTHERS = ["smolvlm", "gemma3_vision", "gemma4_vision", "mistral3"]
TOKENS = 12
FIRST, SECOND = noise(150, 70), noise(40, 90, 1)


def greedy(model, prompt):
    return model.generate(prompt, max_tokens=TOKENS, ignore_eos=True)


def expected(llm, messages):
    params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    return llm.chat(messages, params)[0]


def asking(*pictures, text="What is it?", **fields):
    return [c_message("user", text, *(c_image(picture, **fields) for picture in pictures))]


class Canceller:
    """Counts the library's questions, and says to cancel at one of them."""

    def __init__(self):
        self.asked, self.cancel_at = 0, None
        self.function = ShouldCancel(self._answer)

    def _answer(self, context):
        self.asked += 1
        return self.asked == self.cancel_at


@pytest.fixture
def model(package, unpacked):
    with Model(unpacked(package("qwen3_vl"))) as model:
        yield model


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        *((name, "f32") for name in QWEN_VL + OTHERS),
        pytest.param("qwen3_5_moe", "f32", marks=slow),
        *(pytest.param(name, "int8", marks=slow) for name in QWEN_VL + OTHERS),
    ],
)
def test_two_turns_with_two_pictures_give_pythons_tokens(package, unpacked, name, weights):
    path, ours, theirs = package(name, weights), [], []
    # The first picture lies across the end of the first step.
    turns = [(FIRST, "What is it?"), (SECOND, "And this?")]
    ours.append(c_message("system", "q" * 225))
    theirs.append({"role": "system", "content": "q" * 225})
    with LLM(path, threads=1) as llm, Model(unpacked(path), threads=2) as model:
        for picture, question in turns:
            ours, theirs = ours + asking(picture, text=question), theirs + user(picture, question)
            answer, result = greedy(model, ours), expected(llm, theirs)
            assert model.tokenize(ours) == result.prompt_token_ids
            assert answer.token_ids == result.token_ids
            said = answer.text.replace("\0", "")
            ours.append(c_message("assistant", said))
            theirs.append({"role": "assistant", "content": said})
    assert answer.cached_tokens > 225 or name.startswith("qwen3_5")  # a state cannot go back


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "smolvlm2"])
def test_a_clip_beside_a_picture_gives_pythons_tokens(package, unpacked, name):
    path, frames = package(name), noisy_frames(4, 70, 60)
    clip = video(encoded(frames, 1, **LOSSLESS), fps=1)
    with LLM(path, threads=1) as llm, Model(unpacked(path)) as model:
        assert model.info.takes_clips
        ours = [c_message("user", "Compare.", c_image(frames, fps=1), c_image(SECOND))]
        result = expected(llm, user(clip, SECOND, "Compare."))
        assert model.tokenize(ours) == result.prompt_token_ids
        assert greedy(model, ours).token_ids == result.token_ids


def test_text_takes_images_at_its_placeholders(model):
    text = "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>Hi<|im_end|>\n"
    prompt = c_prompt(text + "<|im_start|>assistant\n", [c_image(FIRST)])
    assert greedy(model, prompt).token_ids == greedy(model, asking(FIRST, text="Hi")).token_ids


def test_the_cache_knows_a_picture_by_its_pixels(model):
    changed = np.array(FIRST)
    changed[-1, -1, -1] ^= 128
    length, start = len(model.tokenize(asking(FIRST))), len(model.tokenize("<|im_start|>user\n"))
    first = greedy(model, asking(FIRST))
    padded = np.pad(np.array(FIRST), ((0, 0), (0, 3), (0, 0)))[:, :-3]
    again = greedy(model, asking(padded))
    assert (again.cached_tokens, again.token_ids) == (length - 1, first.token_ids)
    assert greedy(model, asking(changed)).cached_tokens == start + 1


def test_a_clip_at_another_speed_is_not_taken_from_the_cache(package, unpacked):
    frames = noisy_frames(4, 70, 60)
    with Model(unpacked(package("qwen2_5_vl"))) as model:
        greedy(model, asking(frames, fps=2))
        after = greedy(model, asking(frames, fps=0.5))
        model.reset()
        assert after.token_ids == greedy(model, asking(frames, fps=0.5)).token_ids
        assert 0 < after.cached_tokens < len(model.tokenize(asking(frames, fps=0.5))) - 10


def test_kept_features_serve_a_picture_that_has_moved_and_is_repeated(model, package):
    greedy(model, asking(FIRST))
    ours = greedy(model, [c_message("system", "Be brief."), *asking(FIRST, FIRST)])
    with LLM(package("qwen3_vl"), threads=1) as llm:
        theirs = [{"role": "system", "content": "Be brief."}, *user(FIRST, FIRST, "What is it?")]
        assert ours.token_ids == expected(llm, theirs).token_ids


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_5"])
def test_a_call_can_be_cancelled_anywhere_and_then_repeated(package, unpacked, name):
    canceller, messages = Canceller(), asking(FIRST, text="q" * 300)
    with Model(unpacked(package(name)), should_cancel=canceller.function) as model:
        whole = model.generate(messages, max_tokens=2, ignore_eos=True).token_ids
        # A slow machine adds questions, but these come before each resizing, tower and step.
        for canceller.cancel_at in range(1, 6):
            model.reset()
            canceller.asked = 0
            with pytest.raises(LibraryError, match="CANCELLED: should_cancel"):
                model.generate(messages, max_tokens=2, ignore_eos=True)
            assert model.generate(messages, max_tokens=2, ignore_eos=True).token_ids == whole


def test_a_recurrent_model_that_is_cancelled_between_tokens_keeps_its_state(package, unpacked):
    canceller, tokens = Canceller(), list(range(5, 25))

    def cancel_next(answer):
        tokens.append(answer.token_ids[-1])
        canceller.cancel_at = canceller.asked + 1

    with Model(unpacked(package("qwen3_5")), should_cancel=canceller.function) as model:
        whole = greedy(model, tokens).token_ids
        with pytest.raises(LibraryError, match="CANCELLED: should_cancel"):
            model.generate(tokens, cancel_next, ignore_eos=True)
        rest = greedy(model, tokens)
    assert (rest.cached_tokens, rest.token_ids[:-1]) == (20, whole[1:])


def test_a_placeholder_needs_its_image_and_an_image_its_placeholder(model, package):
    vision = Package.open(package("qwen3_vl")).manifest["model"]["vision"]
    one, clip = [c_image(FIRST)], [c_image(noisy_frames(2, 32, 32), fps=1)]
    for prompt, reason in [
        ("<|image_pad|> What is it?", r"placeholder <\|image_pad\|>, and image 0 is missing"),
        (c_prompt("<|image_pad|>" * 2, one), "image 1 is missing"),
        (c_prompt("<|image_pad|>", clip), "image 0 is of the other kind"),
        (c_prompt("What is it?", one), r"has no <\|image_pad\|> for image 0"),
        (c_prompt("<|video_pad|><|image_pad|>", one), "with no image for it"),
        ("<|video_pad|>", "with no image for it"),
        ([5, vision["token_id"]], "with no image for it"),
        (c_prompt([5], one), "go only with its text"),
    ]:
        with pytest.raises(LibraryError, match=f"INVALID_ARGUMENT: .*{reason}"):
            greedy(model, prompt)
    ids = model.tokenize(asking(text="<|image_pad|> is only text here"))
    assert vision["token_id"] not in ids


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"size": 0}, "image.size is 0"),
        ({"width": 0}, "it is 0x70"),
        ({"width": 65536}, "from 1 to 65535 pixels a side"),
        ({"width": 20000, "height": 20000}, "at most 210000000 in all"),
        ({"channels": 1}, "channels must be 3 or 4"),
        ({"stride": 449}, "stride must be from 450"),
        ({"stride": ctypes.c_size_t(-450).value}, "stride must be from 450"),
        ({"pixels": None}, "either pixels or frames"),
        ({"frame_count": 1}, "either pixels or frames"),
        ({"max_pixels": 2**24 + 1}, "must be at most 16777216"),
        ({"min_pixels": 9, "max_pixels": 8}, "min_pixels 9 is above max_pixels 8"),
        ({"width": 201, "height": 1, "stride": 0}, "aspect ratio of up to 200"),
    ],
)
def test_a_bad_picture_is_named(model, fields, reason):
    with pytest.raises(LibraryError, match=f"INVALID_ARGUMENT: .*{reason}"):
        greedy(model, asking(FIRST, **fields))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({}, "fps must be above 0"),
        ({"fps": float("nan")}, "fps must be above 0"),
        ({"fps": 1e-5}, "shorter than a day"),
        ({"fps": 1, "frame_count": 2049}, "frame_count must be from 1 to 2048"),
        ({"fps": 1, "frames": (ctypes.c_void_p * 2)()}, r"frames\[0\] is NULL"),
    ],
)
def test_a_bad_clip_is_named(model, fields, reason):
    with pytest.raises(LibraryError, match=f"INVALID_ARGUMENT: cannot use image 0: .*{reason}"):
        greedy(model, asking(noisy_frames(2, 32, 32), **fields))


def test_too_many_tokens_are_refused_before_any_pixel_is_read(model):
    unreadable = {"pixels": 1, "min_pixels": 2**24}
    with pytest.raises(LibraryError, match=r"TOO_LONG: the images alone .* room for 1024"):
        greedy(model, asking(FIRST, **unreadable))


def test_a_model_says_what_it_does_not_take(tiny_package, package, unpacked):
    with Model(unpacked(tiny_package)) as model:
        assert (model.info.takes_images, model.info.takes_clips) == (0, 0)
        with pytest.raises(LibraryError, match=r"UNSUPPORTED: .*it has no vision tower"):
            greedy(model, asking(FIRST))
    with Model(unpacked(package("smolvlm"))) as model:
        assert (model.info.takes_images, model.info.takes_clips) == (1, 0)
        with pytest.raises(LibraryError, match=r"UNSUPPORTED: .*takes no clips"):
            greedy(model, asking(noisy_frames(2, 32, 32), fps=1))


def test_a_transparent_picture_is_shown_on_white(model):
    clear, white = Image.new("RGBA", (64, 64)), Image.new("RGB", (64, 64), "white")
    assert greedy(model, asking(clear)).token_ids == greedy(model, asking(white)).token_ids


@pytest.mark.parametrize(
    ("name", "rounds"),
    [
        ("qwen3_vl", 60),
        *(pytest.param(name, 1500, marks=slow) for name in ["qwen2_5_vl", "qwen3_vl", "smolvlm2"]),
        *(pytest.param(name, 500, marks=slow) for name in OTHERS[1:]),
    ],
)
def test_the_fuzz_run(fuzz, package, name, rounds):
    def statuses(mode, rounds=rounds):
        return fuzz(package(name), mode, rounds, "fuzz_images")

    assert statuses("images") >= {Status.OK, Status.CANCELLED, Status.INVALID_ARGUMENT}
    assert statuses("description") >= {Status.OK, Status.DAMAGED}
    if rounds > 100:
        assert statuses("memory", 400) == {Status.OK, Status.OUT_OF_MEMORY}
