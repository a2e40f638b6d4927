"""What the C library gives the tower and the decoder for an image, against the Python runtime."""

import json

import numpy as np
import pytest
import xxhash
from PIL import Image

from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.messages import MediaSource
from aotpack.runtime.inputs.prompts import InputProcessor
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from support.c_library import run_tool
from support.clips import LOSSLESS, encoded

CLIP_MODELS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "smolvlm2"]
PICTURE_MODELS = [*CLIP_MODELS[:3], "smolvlm", "gemma3_vision", "gemma4_vision", "mistral3"]


class Case:
    def __init__(self, rng, frames=0):
        width, height = np.exp(rng.uniform(0, np.log(150 if frames else 500), 2)).astype(int)
        channels = rng.choice([3, 4])
        self.padded = rng.integers(
            0, 256, (frames or 1, height, width * channels + rng.choice([0, 5])), np.uint8
        )
        self.pixels = self.padded[:, :, : width * channels].reshape(-1, height, width, channels)
        if channels == 4 and (frames or rng.random() < 0.5):
            self.pixels[..., 3] = 255
        self.frames, self.fps = frames, int(rng.choice([1, 2, 4, 10, 20]))
        least, most = sorted(np.exp(rng.uniform(0, np.log(60_000), 2)).astype(int).tolist())
        self.range = {"min_pixels": least, "max_pixels": most}
        self.range = {name: value for name, value in self.range.items() if rng.random() < 0.4}

    def for_c(self):
        _, height, width, channels = self.pixels.shape
        stride, bounds = self.padded.shape[2], ("min_pixels", "max_pixels")
        numbers = [width, height, channels, stride, self.frames, self.fps]
        numbers += [self.range.get(name, 0) for name in bounds]
        size = (height - 1) * stride + width * channels
        frames = (frame.tobytes()[:size] for frame in self.padded)
        return " ".join(map(str, numbers)).encode() + b"\n" + b"".join(frames)

    def source(self):
        if not self.frames:
            return MediaSource(Image.fromarray(self.pixels[0]), "image")
        file = encoded(self.pixels[..., :3], self.fps, **LOSSLESS)
        return MediaSource(file, "video", "video", (("fps", self.fps), ("num_frames", self.frames)))


def pythons(processor, specs, text, case):
    """None if it refuses the case."""
    try:
        prompt = processor.from_rendered(text, [case.source()], case.range)
    except RequestError:
        return None
    if len(prompt.token_ids) >= processor.images.max_tokens:
        return None
    tower = [
        xxhash.xxh64_hexdigest(np.ascontiguousarray(inputs[spec["name"]], spec["dtype"]))
        for inputs in (image.tower_inputs() for image in prompt.images)
        for spec in specs
    ]
    positions = np.arange(len(prompt.token_ids)) if prompt.positions is None else prompt.positions
    return {
        "tower": [*tower, None],
        "ids": prompt.token_ids,
        "positions": positions.ravel().tolist(),
        "error": "",
    }


@pytest.fixture
def show(package, unpacked, sanitized):
    def run(name, text, cases):
        program = sanitized("show_inputs", "-Wl,--wrap=call_program,--wrap=native_run")
        given = b"".join(case.for_c() for case in cases)
        lines = run_tool(program, unpacked(package(name)), text, input=given).splitlines()
        return [json.loads(line) for line in lines]

    return run


@pytest.fixture
def compare(package, show):
    def run(name, kind, cases):
        opened = Package.open(package(name))
        processor = InputProcessor(opened, EngineOptions())
        text = f"Look: {processor.placeholders[kind]} What is it?"
        specs, taken = opened.manifest["programs"]["vision"]["inputs"], 0
        for case, ours in zip(cases, show(name, text, cases), strict=True):
            if expected := pythons(processor, specs, text, case):
                assert ours == expected, (case.pixels.shape, case.fps, case.range)
                taken += 1
            else:
                assert ours["error"], (case.pixels.shape, case.range)
        assert taken > len(cases) / 2

    return run


def test_a_picture_is_not_encoded_again_when_its_tokens_must_be(show):
    case = Case(np.random.default_rng(0))
    first, second = show("smolvlm", "<image>", [case, case])
    assert len(first["tower"]) > 1 and second["tower"] == [None]
    assert second["ids"] == first["ids"]


@pytest.mark.parametrize("count", [4, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PICTURE_MODELS)
def test_random_pictures_give_the_same_bytes(compare, name, count):
    rng = np.random.default_rng(count)
    compare(name, "image", [Case(rng) for _ in range(count)])


@pytest.mark.parametrize("count", [3, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CLIP_MODELS)
def test_random_clips_give_the_same_bytes(compare, name, count):
    rng = np.random.default_rng(count)
    # Python samples frames, and from Qwen2's only whole pairs. These counts make it take all.
    counts = [1, 2, 4, 6] if name.startswith("qwen2") else [1, 2, 3, 5, 6]
    compare(name, "video", [Case(rng, int(rng.choice(counts))) for _ in range(count)])
