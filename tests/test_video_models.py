"""Videos through whole packages, against transformers' processors and models.

The processors need torchvision, so what they give is kept in a fixture. A slow test holds that to
them, and writes it again if AOTPACK_RECORD is set.
"""

import itertools
import json
import os
import pickle
import re
import subprocess
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from PIL import Image

from aotpack.builder import build
from aotpack.cli.main import main
from aotpack.runtime import LLM, RequestError, SamplingParams
from aotpack.runtime.inputs.prompts import InputProcessor
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from support import reference
from support.clips import LOSSLESS, encoded, moving_circle, noisy_frames, video, video_url
from support.pictures import noise, user
from support.reference import VISION_PARAMS as PARAMS
from support.server import serving

TESTS = Path(__file__).parent
RECORD = TESTS / "fixtures" / "video-processors.json"
PROCESSORS_PYTHON = TESTS.parent / ".venv-video" / "bin" / "python"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
QWEN = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
PICTURE = noise(112, 64)
# Name: frames, their rate, their size, whether an image follows, and the options.
CLIPS = {
    "alone": (37, 10, (90, 60), False, {}),
    "beside an image": (23, 3, (60, 130), True, {"fps": 0.7}),
    "an odd count": (30, 24, (64, 64), False, {"num_frames": 5}),
    "a long one": (50, 1, (20, 30), False, {"fps": 0.1}),
}
CASES = list(itertools.product([*QWEN, "smolvlm2"], CLIPS))

needs_processors = pytest.mark.skipif(
    not PROCESSORS_PYTHON.exists(), reason="run `make .venv-video/.installed`"
)


def conversation(clip, with_image):
    return user("See", video(clip), *(["and", PICTURE] if with_image else []), "What moves?")


def lossless(case):
    count, fps, size, with_image, options = CLIPS[case]
    frames = noisy_frames(count, *size)
    return frames, encoded(frames, fps, **LOSSLESS), with_image, options


def runs_of(ids):
    return " ".join(f"{token}*{len(list(run))}" for token, run in itertools.groupby(ids))


def qwen_pixels(frames, grid, processor):
    """As the video processor lays them out, from the image processor's own arithmetic."""
    size = (grid[2] * processor.patch_size, grid[1] * processor.patch_size)
    resized = [Image.fromarray(frame).resize(size, Image.BICUBIC) for frame in frames]
    resized += resized[-1:] * (len(resized) % 2)
    stills = processor(resized, do_resize=False, return_tensors="pt")["pixel_values"]
    pairs = stills.view(grid[0], 2, grid[1] * grid[2], 3, 2, -1)[:, :, :, :, 0]
    return pairs.permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1)


def qwen_inputs(folder, ids, frames, recorded, with_image):
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    config, ids = reference.load(folder).config, torch.tensor([ids])
    inputs = dict(processor(PICTURE, return_tensors="pt")) if with_image else {}
    inputs["mm_token_type_ids"] = (ids == config.image_token_id) + 2 * (
        ids == config.video_token_id
    )
    inputs["pixel_values_videos"] = qwen_pixels(frames, recorded["video_grid_thw"][0], processor)
    for name in recorded.keys() & {"video_grid_thw", "second_per_grid_ts"}:
        inputs[name] = torch.tensor(recorded[name])
    return inputs


def smolvlm_pixels(frames, tile, edge):
    height, width = frames[0].shape[:2]
    short = int(edge / (width / height)) if width >= height else int(edge * (width / height))
    size = (edge, short + short % 2)[:: 1 if width >= height else -1]
    tiles = [
        Image.fromarray(frame).resize(size, Image.LANCZOS).resize((tile, tile), Image.LANCZOS)
        for frame in frames
    ]
    return torch.tensor(np.array(tiles) / 127.5 - 1, dtype=torch.float32).permute(0, 3, 1, 2)[None]


def assert_equals_the_model(result, source, inputs):
    tokens, logprobs = reference.greedy(source, result.prompt_token_ids, 8, **inputs)
    assert result.token_ids == tokens
    np.testing.assert_allclose(result.logprobs, logprobs, atol=2e-4)


@pytest.mark.parametrize("name", [*QWEN, "smolvlm2"])
def test_f32_equals_transformers_with_a_clip_alone_and_beside_an_image(name, checkpoint, package):
    record, folder = json.loads(RECORD.read_text()), checkpoint(name)
    with LLM(package(name), max_num_batched_tokens=29) as llm:
        for case in CLIPS:
            (frames, clip, with_image, options), recorded = lossless(case), record[name][case]
            (result,) = llm.chat(
                conversation(clip, with_image), PARAMS, mm_processor_kwargs=options
            )
            assert runs_of(result.prompt_token_ids) == recorded["input_ids"], case
            frames = frames[recorded["indices"][0]]
            if name in QWEN:
                inputs = qwen_inputs(folder, result.prompt_token_ids, frames, recorded, with_image)
            else:
                tiles = [smolvlm_pixels(frames, 64, 192)]
                if with_image:
                    processor = transformers.SmolVLMImageProcessorPil.from_pretrained(folder)
                    tiles.append(processor(PICTURE, return_tensors="pt")["pixel_values"])
                inputs = {"pixel_values": torch.cat(tiles, dim=1)}
            assert_equals_the_model(result, folder, inputs)


def run_processors(cases, folder):
    (folder / "cases").write_bytes(pickle.dumps(cases))
    script = TESTS / "support" / "video_reference.py"
    command = [PROCESSORS_PYTHON, "-P", script, folder / "cases", folder / "results"]
    subprocess.run(command, check=True)
    return pickle.loads((folder / "results").read_bytes())


@pytest.mark.slow
@needs_processors
def test_the_record_is_what_the_processors_give(checkpoint, tmp_path):
    cases = []
    for index, (name, case) in enumerate(CASES):
        _, clip, with_image, options = lossless(case)
        (file := tmp_path / f"{index}.mov").write_bytes(clip)
        if name in QWEN:  # whose processors want exactly one of the two
            options = {"fps": None if options else 2} | options

        cases.append((str(checkpoint(name)), conversation(str(file), with_image), options))
    record = {}
    for (name, case), result in zip(CASES, run_processors(cases, tmp_path), strict=True):
        kept = {"input_ids": runs_of(result["input_ids"][0]), "indices": result["indices"]}
        for key in sorted(result.keys() & {"video_grid_thw", "second_per_grid_ts"}):
            kept[key] = result[key].tolist()
        record.setdefault(name, {})[case] = kept
    if os.environ.get("AOTPACK_RECORD"):
        RECORD.write_text(json.dumps(record) + "\n")
    assert record == json.loads(RECORD.read_text())


@pytest.mark.slow
@needs_processors
@pytest.mark.parametrize(
    ("name", "share"), [("qwen2_5_vl", 0.007), ("qwen3_vl", 0.007), (SMOLVLM2, 0.023)]
)
def test_pixels_differ_from_the_processors_only_as_the_docs_say(
    name, share, checkpoint, package, tmp_path
):
    grain = noisy_frames(24, 640, 360) // 4
    frames = np.array(list(moving_circle(24, 640, 360))) // 4 * 3 + grain
    (file := tmp_path / "a.mp4").write_bytes(encoded(frames, 12))
    messages = conversation(str(file), False)
    (result,) = run_processors([(str(checkpoint(name)), messages, {"fps": 2})], tmp_path)
    maker = InputProcessor(Package.open(package(name)), EngineOptions(fps=2, max_model_len=4096))
    prompt = maker.from_messages(conversation(file, False))
    assert prompt.token_ids == result["input_ids"][0].tolist()

    inputs = [piece.tower_inputs() for piece in prompt.images]
    if name in QWEN:
        _, down, across = result["video_grid_thw"][0]
        rows, columns = inputs[0]["positions"].T
        places = (rows // 2 * (across // 2) + columns // 2) * 4 + rows % 2 * 2 + columns % 2
        theirs = result["pixel_values_videos"].reshape(len(inputs), down * across, -1)[:, places]
    else:
        cut = result["pixel_values"][0].reshape(-1, 3, 32, 16, 32, 16).transpose(0, 2, 4, 1, 3, 5)
        theirs = cut.reshape(len(inputs), 1024, -1)[:, inputs[0]["position_ids"][:, 0]]
    ours = np.array([each["patches"] for each in inputs])
    deviations = maker.images.vision["video"]["settings"]["std"]
    errors = abs(ours - theirs).reshape(-1, 3, ours.shape[-1] // 3)
    levels = np.round(errors * np.array(deviations)[:, None] * 255)
    assert levels.max() <= 2 and (levels > 0).mean() == pytest.approx(share, abs=0.002)


@pytest.mark.slow
@needs_processors
def test_smolvlm2_equals_transformers_in_f32(package, tmp_path):
    (file := tmp_path / "a.mp4").write_bytes(encoded(moving_circle(30, 320, 240)))
    (theirs,) = run_processors([(SMOLVLM2, conversation(str(file), False), {})], tmp_path)
    still = user(noise(64, 14).resize((900, 200)), "What is this?")
    with LLM(package(SMOLVLM2)) as llm:
        of_clip, of_still = llm.chat([conversation(file, False), still], PARAMS)
    assert of_clip.prompt_token_ids == theirs["input_ids"][0].tolist()
    with av.open(file) as container:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode()])
    pixels = smolvlm_pixels(frames[theirs["indices"][0]], 512, 2048)
    assert_equals_the_model(of_clip, SMOLVLM2, {"pixel_values": pixels})
    reference.assert_chat_equals_transformers(of_still, SMOLVLM2, still)


@pytest.mark.slow
def test_smolvlm2_names_the_colour_of_a_moving_shape_through_the_openai_client(package):
    with serving(package(SMOLVLM2, "int8")) as server:
        for colour in ("blue", "red", "green"):
            clip = video_url(encoded(moving_circle(40, 320, 240, colour)))
            reply = server.client.chat.completions.create(
                model=server.client.models.list().data[0].id,
                messages=user(clip, "What colour is the moving circle?"),
                temperature=0,
                max_tokens=20,
            )
            assert colour in reply.choices[0].message.content.lower()


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_5", "smolvlm2"])
@pytest.mark.parametrize("caching", [True, False])
def test_a_follow_up_does_not_encode_the_clip_again(name, caching, package):
    messages = conversation(lossless("alone")[1], False)
    with LLM(package(name), enable_prefix_caching=caching) as llm:
        answer = {"role": "assistant", "content": llm.chat(messages, PARAMS)[0].text}
        encoded_pieces = llm.stats().encoded_images
        llm.chat([*messages, answer, *user("Are you sure?")], PARAMS)
        assert llm.stats().encoded_images == encoded_pieces > 1


def test_the_same_frames_at_another_speed_share_no_cached_keys(package):
    frames = noisy_frames(8, 112, 112)
    fast, slow = (user(video(encoded(frames, fps, **LOSSLESS)), "a" * 40) for fps in (2, 1))
    with LLM(package("qwen2_5_vl")) as llm:
        first, second = (llm.chat(messages, PARAMS)[0] for messages in (fast, slow))
        (cold,) = llm.chat(slow, PARAMS, cache_salt="cold")
    assert first.prompt_token_ids == second.prompt_token_ids
    assert first.logprobs != second.logprobs == cold.logprobs


def test_time_positions_stay_within_the_models_own(package):
    def lasting(seconds):  # the second pair comes half way, at four positions a second
        frames = noisy_frames(4, 56, 56)
        return conversation(encoded(frames, Fraction(4, seconds), **LOSSLESS), False)

    params = SamplingParams(max_tokens=100, ignore_eos=True)
    with LLM(package("qwen2_5_vl")) as llm:
        with pytest.raises(RequestError, match=r"the video is too long.* 1024 of them"):
            llm.chat(lasting(600), params)
        (result,) = llm.chat(lasting(480), params)
    assert result.finish_reason == "length" and 0 < len(result.token_ids) < 64


def test_options_come_from_the_part_the_request_the_run_or_the_build(checkpoint, tmp_path):
    options = {"num_frames": 6, "max_pixels": 64 * 64, "verify": False}
    path = build(checkpoint("qwen3_vl"), weights="f32", output=tmp_path / "a.pkg", **options)
    shown = CliRunner().invoke(main, ["inspect", str(path)]).output
    assert re.search(r"Video +qwen3_vl, max_pixels 4096, num_frames 6", shown)
    clip = encoded(moving_circle(40, 128, 128))
    for run, request, part, expected in [
        ({}, {}, {}, [4] * 3),
        ({"fps": 2}, {}, {}, [4] * 4),
        ({"fps": 2, "max_pixels": 96 * 96}, {"num_frames": 2}, {}, [9]),
        ({"max_pixels": 10**6}, {"max_video_pixels": 6 * 96 * 96}, {}, [9] * 3),
        ({}, {"num_frames": 2}, {"fps": 5, "num_frames": 10, "min_pixels": 160 * 160}, [25] * 5),
        ({"limit_pixels_per_image": 64 * 64}, {}, {"max_pixels": 10**6}, [4] * 3),
    ]:
        maker = InputProcessor(Package.open(path), EngineOptions(**run))
        prompt = maker.from_messages(user(video(clip, **part)), None, request)
        assert [piece.end - piece.start for piece in prompt.images] == expected
