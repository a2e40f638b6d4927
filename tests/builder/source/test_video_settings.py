"""A video processor's settings, from each of the files that may hold them."""

import json

import pytest
import transformers

from aotpack.builder.errors import BuildError
from aotpack.builder.source.vision.video import read_video_spec

CONFIG = transformers.Qwen3VLConfig()


def spec_of(folder, config=CONFIG, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content), encoding="utf-8-sig")
    return read_video_spec(folder, config, lambda _: config.video_token_id)


def sized(most):
    return {"size": {"shortest_edge": 4096, "longest_edge": most}, "fps": None, "image_std": 0.25}


def test_each_file_overrides_the_older_ones(tmp_path):
    for most, name, content in [
        (10**5, "preprocessor_config", sized(10**5)),
        (10**6, "video_preprocessor_config", sized(10**6)),
        (10**7, "processor_config", {"video_processor": sized(10**7)}),
    ]:
        settings = spec_of(tmp_path, **{name: content})["settings"]
        assert (settings["max_video_pixels"], settings["fps"]) == (most, 2)
        assert settings["std"] == [0.25] * 3


def test_a_cap_on_each_frame_is_kept(tmp_path):
    capped = {"video_preprocessor_config": {"cap_pixels_per_frame": True}}
    assert spec_of(tmp_path, **capped)["max_pixels"] == 768 * 32 * 32
    settings = spec_of(tmp_path, transformers.Qwen2VLConfig(), **capped)["settings"]
    assert settings["max_video_pixels"] == 2 * 115_200 * 28 * 28


@pytest.mark.parametrize("wrong", [{"fps": "fast"}, {"do_resize": False}, {"image_mean": [1, 2]}])
def test_a_wrong_value_is_named_with_its_file(wrong, tmp_path):
    with pytest.raises(BuildError, match=f"{next(iter(wrong))} in video_preprocessor_config.json"):
        spec_of(tmp_path, video_preprocessor_config=wrong)


def test_a_tokenizer_without_the_video_token_gives_a_package_for_images_alone(tmp_path):
    assert read_video_spec(tmp_path, CONFIG, lambda _: None) is None
