"""A video processor's settings. They are read from its file, since its class needs torchvision."""

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from PIL.Image import Resampling
from pydantic import BaseModel, BeforeValidator, Field, PositiveFloat, PositiveInt, ValidationError
from transformers import PreTrainedConfig
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from aotpack.builder.errors import BuildError
from aotpack.builder.source.json_files import read_json
from aotpack.runtime.inputs.images.family import PixelRange
from aotpack.runtime.package.manifest import VideoSpec

_FILES = ("video_preprocessor_config.json", "preprocessor_config.json")
_QWEN_TOKEN = "<|video_pad|>"

_Channels = Annotated[
    list[float],
    Field(min_length=3, max_length=3),
    BeforeValidator(lambda x: x if isinstance(x, list) else [x] * 3),
]
_Size = dict[str, PositiveInt | None]


class _Processor(BaseModel):
    """The names and the defaults are transformers'."""

    do_resize: Literal[True] = True
    resample: Resampling = Resampling.BICUBIC
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: _Channels = [0.5] * 3
    image_std: _Channels = [0.5] * 3
    size: _Size = {}
    fps: PositiveFloat | None = None
    num_frames: PositiveInt | None = None

    @abstractmethod
    def spec(self, config: Any) -> VideoSpec: ...

    def _pixel_settings(self) -> dict[str, Any]:
        return {
            "resample": int(self.resample),
            "rescale_factor": self.rescale_factor if self.do_rescale else 1.0,
            "mean": self.image_mean if self.do_normalize else [0.0] * 3,
            "std": self.image_std if self.do_normalize else [1.0] * 3,
        }


class _Qwen(_Processor):
    min_frames: PositiveInt = 4
    max_frames: PositiveInt = 768
    cap_pixels_per_frame: bool = False

    def _spec(self, family: str, config: Any, own: dict[str, Any], frame: PixelRange) -> VideoSpec:
        sampling = self.model_dump(include={"num_frames", "min_frames", "max_frames"})
        # Qwen2-VL's processor would take every frame. Qwen's own tools take two a second.
        sampling["fps"] = None if self.num_frames else self.fps or 2
        return VideoSpec(
            family=family,
            placeholder=f"<|vision_start|>{_QWEN_TOKEN}<|vision_end|>",
            token=_QWEN_TOKEN,
            token_id=config.video_token_id,
            min_pixels=frame.min_pixels,
            max_pixels=frame.max_pixels,
            options={},
            settings=self._pixel_settings() | sampling | own,
        )


class _Qwen2(_Qwen):
    """Its size is that of a frame."""

    image_mean: _Channels = OPENAI_CLIP_MEAN
    image_std: _Channels = OPENAI_CLIP_STD
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    max_video_tokens: PositiveInt = 128_000

    def spec(self, config: Any) -> VideoSpec:
        tower = config.vision_config
        cap = int(self.max_video_tokens * _token_pixels(tower) * 0.9) * tower.temporal_patch_size
        own = {
            "tokens_per_second": getattr(tower, "tokens_per_second", None),
            "max_video_pixels": cap if self.cap_pixels_per_frame else None,
        }
        least = self.min_pixels or self.size.get("shortest_edge") or 128 * 28**2
        most = self.max_pixels or self.size.get("longest_edge") or 768 * 28**2
        return self._spec("qwen2_vl", config, own, PixelRange(least, most))


class _Qwen3(_Qwen):
    """Its size is that of all frames together."""

    max_video_tokens: PositiveInt = 768  # of a frame, despite its name

    def spec(self, config: Any) -> VideoSpec:
        own = {
            "min_video_pixels": self.size.get("shortest_edge") or 128 * 32**2,
            "max_video_pixels": self.size.get("longest_edge") or 768 * 32**2,
        }
        cap = self.max_video_tokens * _token_pixels(config.vision_config)
        most = cap if self.cap_pixels_per_frame else None
        return self._spec("qwen3_vl", config, own, PixelRange(None, most))


class _SmolSampling(BaseModel):
    fps: PositiveFloat | None = None
    max_frames: PositiveInt | None = None
    video_size: _Size = {}


class _SmolVLM(_Processor):
    resample: Resampling = Resampling.LANCZOS
    video_sampling: _SmolSampling = _SmolSampling()

    def spec(self, config: Any) -> VideoSpec:
        sampling = self.video_sampling
        own = {
            "fps": sampling.fps or self.fps or 1,
            "num_frames": sampling.max_frames or self.num_frames or 64,
            "longest_edge": (self.size or sampling.video_size).get("longest_edge") or 4 * 364,
        }
        return VideoSpec(
            family="smolvlm",
            placeholder="<video>",
            token="<image>",
            token_id=config.image_token_id,
            min_pixels=None,
            max_pixels=None,
            options={},
            settings=self._pixel_settings() | own,
        )


_PROCESSORS: dict[str, type[_Processor]] = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), _Qwen2),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _Qwen3),
    "smolvlm": _SmolVLM,
}


def read_video_spec(
    folder: Path, config: PreTrainedConfig, token_id: Callable[[str], int | None]
) -> VideoSpec | None:
    """None if the family takes no video, or if the tokenizer has no token for it."""
    if not (processor := _PROCESSORS.get(config.model_type)):
        return None
    name, saved = _saved_settings(folder)
    try:
        spec = processor(**{k: v for k, v in saved.items() if v is not None}).spec(config)
    except ValidationError as error:
        first = error.errors()[0]
        raise BuildError(f"{first['loc'][0]} in {name} is not valid: {first['msg']}") from None
    return spec if token_id(spec["token"]) == spec["token_id"] else None


def _saved_settings(folder: Path) -> tuple[str, dict[str, Any]]:
    """From the first file that transformers would find them in."""
    nested = read_json(folder / "processor_config.json").get("video_processor")
    if isinstance(nested, dict):
        return "processor_config.json", nested
    name = next((name for name in _FILES if (folder / name).is_file()), _FILES[0])
    return name, read_json(folder / name)


def _token_pixels(tower: Any) -> int:
    return int(tower.patch_size * tower.spatial_merge_size) ** 2
