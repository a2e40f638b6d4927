"""The options of `aotpack run`, which `LLM` takes too."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypedDict

from aotpack.runtime.errors import OptionError
from aotpack.runtime.host import usable_threads
from aotpack.runtime.params.sampling import is_within
from aotpack.runtime.params.speculative import parse_speculative_config
from aotpack.runtime.params.video import VideoOptions
from aotpack.runtime.targets import ExecutorOptions

DEFAULT_MEDIA_LIMITS = {"image": 64, "video": 8}
MAX_TEMPLATE_CHARACTERS = 1 << 20
_COUNTS = (
    "threads",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "limit_pixels_per_image",
)


class EngineKeywords(TypedDict, total=False):
    device: str | None
    threads: int | None
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_memory: int | str | None
    gpu_memory_utilization: float | None
    seed: int | None
    enable_prefix_caching: bool
    speculative_config: Mapping[str, Any] | None
    split_special_tokens: bool
    chat_template: str | None
    min_pixels: int | None
    max_pixels: int | None
    fps: float | None
    num_frames: int | None
    max_video_pixels: int | None
    limit_pixels_per_image: int | None
    limit_mm_per_prompt: Mapping[str, Any] | None
    allowed_media_domains: Sequence[str]
    allowed_local_media_path: str | os.PathLike[str] | None


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    device: str | None = None
    threads: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 512
    kv_cache_memory: int | str | None = None
    gpu_memory_utilization: float | None = None
    seed: int | None = None  # draws the seeds of requests that bring none
    enable_prefix_caching: bool = True
    speculative_config: Mapping[str, Any] | None = None
    split_special_tokens: bool = False
    chat_template: str | None = None  # Jinja, in place of the package's
    min_pixels: int | None = None
    max_pixels: int | None = None
    fps: float | None = None
    num_frames: int | None = None
    max_video_pixels: int | None = None
    limit_pixels_per_image: int | None = None
    limit_mm_per_prompt: Mapping[str, Any] | None = None
    allowed_media_domains: Sequence[str] = ()
    allowed_local_media_path: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        for name in _COUNTS:
            value = getattr(self, name)
            if value is None and self.__dataclass_fields__[name].default is None:
                continue
            if type(value) is not int or value < 1:
                flag = "--" + name.replace("_", "-")
                raise OptionError(f"{flag} must be a positive integer, not {value!r}")
        if not isinstance(split := self.split_special_tokens, bool):
            raise OptionError(f"split_special_tokens must be True or False, not {split!r}")
        share = self.gpu_memory_utilization
        if share is not None and not (is_within(share, Real, 0, 1) and share):
            raise OptionError(
                f"--gpu-memory-utilization must be above 0 and at most 1, not {share!r}"
            )
        if self.seed is not None and type(self.seed) is not int:
            raise OptionError(f"--seed must be an integer, not {self.seed!r}")
        parse_speculative_config(self.speculative_config)
        parse_media_limits(self.limit_mm_per_prompt)
        VideoOptions().overridden(*self.video)

    @property
    def video(self) -> VideoOptions:
        return VideoOptions(self.fps, self.num_frames, self.max_video_pixels)

    def for_executor(self, longest_chunk: int = 0) -> ExecutorOptions:
        """`longest_chunk` is of a text that cannot be split, and may exceed the budget."""
        return ExecutorOptions(
            device=self.device,
            threads=self.threads or usable_threads(),
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=max(self.max_num_batched_tokens, longest_chunk),
        )


def parse_media_limits(limits: Any) -> dict[str, int]:
    """vLLM's form, which gives each modality a count, or an object that holds a count."""
    limits = {} if limits is None else limits
    wrong = OptionError(f'--limit-mm-per-prompt must be like {{"image": 4}}, not {limits!r}')
    if not isinstance(limits, Mapping) or limits.keys() - {"image", "video", "audio"}:
        raise wrong
    counts = {}
    for kind, default in DEFAULT_MEDIA_LIMITS.items():
        given = limits.get(kind, default)
        counts[kind] = given.get("count", default) if isinstance(given, Mapping) else given
        if type(counts[kind]) is not int or counts[kind] < 0:
            raise wrong
    return counts
