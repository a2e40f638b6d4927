"""How images and videos are prepared: the package's choices, then the run's, then a request's."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from aotpack.runtime.errors import OptionError, PackageError, RequestError
from aotpack.runtime.inputs.images.families import FAMILIES
from aotpack.runtime.inputs.images.family import Layout, PixelRange
from aotpack.runtime.inputs.images.media import LayoutOfSize
from aotpack.runtime.inputs.images.pages import PageRanges, parse_pages
from aotpack.runtime.inputs.images.sources import MediaPolicy
from aotpack.runtime.inputs.images.video.family import Timeline, VideoFamily
from aotpack.runtime.inputs.images.video.qwen_vl import Qwen2Video, Qwen3Video
from aotpack.runtime.inputs.images.video.smolvlm import SmolVLMVideo
from aotpack.runtime.package.manifest import ModelSpec
from aotpack.runtime.params.engine import EngineOptions, parse_media_limits
from aotpack.runtime.params.video import VideoOptions, check_count

VIDEO_FAMILIES: dict[str, type[VideoFamily]] = {
    "qwen2_vl": Qwen2Video,
    "qwen3_vl": Qwen3Video,
    "smolvlm": SmolVLMVideo,
}
MAX_RESIZED_PIXELS = 4096 * 4096
MODEST_PIXELS = 1_000_000  # about 1,000 tokens
_OPTION_NAMES = (*PixelRange._fields, *VideoOptions._fields, "pages")

T = TypeVar("T")


class MediaOptions(NamedTuple):
    pixels: PixelRange
    frame_pixels: PixelRange  # the same choices move both, but a model has its own for each
    video: VideoOptions
    pages: PageRanges | None = None
    has_chosen_size: bool = False


class MediaSettings:
    def __init__(self, model: ModelSpec, options: EngineOptions) -> None:
        self.vision = vision = model["vision"]
        self.family = _known(FAMILIES, vision["family"])(vision["settings"])
        self.policy = MediaPolicy(options.allowed_media_domains, options.allowed_local_media_path)
        self.max_tokens = options.max_model_len or model["max_model_len"]
        self.limits = parse_media_limits(options.limit_mm_per_prompt)
        self.placeholders = {"image": vision["placeholder"]}
        self._pixel_limit = options.limit_pixels_per_image
        pixels = PixelRange(vision["min_pixels"], vision["max_pixels"])
        built = MediaOptions(pixels, pixels, VideoOptions(), None, bool(self._pixel_limit))
        if video := vision.get("video"):
            self.placeholders["video"] = video["placeholder"]
            frame_pixels = PixelRange(video["min_pixels"], video["max_pixels"])
            built = built._replace(
                frame_pixels=frame_pixels, video=VideoOptions(**video["options"])
            )
        run = {"min_pixels": options.min_pixels, "max_pixels": options.max_pixels}
        self.options = self._overridden(built, **run, **options.video._asdict())

    def with_choices(
        self, base: MediaOptions, given: Mapping[str, Any], field: str
    ) -> MediaOptions:
        # vLLM needs this one beside `fps`, and frames are always sampled here.
        given = {k: v for k, v in given.items() if (k, v) != ("do_sample_frames", True)}
        try:
            if unknown := min(given.keys() - _OPTION_NAMES, default=None):
                raise OptionError(f"it takes {', '.join(_OPTION_NAMES)}, and not {unknown!r}")
            return self._overridden(base, **given)
        except OptionError as error:
            raise RequestError(f"{field}: {error}", field) from None

    def video_family(self, timeline: Timeline, options: VideoOptions) -> VideoFamily:
        video = self.vision["video"]
        settings = self.vision["settings"] | video["settings"]
        return _known(VIDEO_FAMILIES, video["family"])(settings, timeline, options)

    def bounded(
        self, layout_of: Callable[[tuple[int, int], PixelRange], Layout], pixels: PixelRange
    ) -> LayoutOfSize:
        def within_limit(size: tuple[int, int]) -> Layout:
            layout, limit = layout_of(size, pixels), self._pixel_limit
            if limit and math.prod(layout.size) > limit:  # enlarging rounds up, and may pass it
                return layout_of(layout.size, PixelRange(None, limit))
            return layout

        return within_limit

    def _overridden(
        self,
        base: MediaOptions,
        min_pixels: Any = None,
        max_pixels: Any = None,
        pages: Any = None,
        **video: Any,
    ) -> MediaOptions:
        return MediaOptions(
            self._limited(base.pixels, min_pixels, max_pixels),
            self._limited(base.frame_pixels, min_pixels, max_pixels),
            base.video.overridden(**video),
            base.pages if pages is None else parse_pages(pages),
            base.has_chosen_size or bool(max_pixels or video.get("max_video_pixels")),
        )

    def _limited(self, pixels: PixelRange, min_pixels: Any, max_pixels: Any) -> PixelRange:
        least, most = overridden(pixels, min_pixels, max_pixels)
        if not (limit := self._pixel_limit):
            return PixelRange(least, most)
        if min_pixels and min_pixels > limit:
            raise OptionError(f"min_pixels {min_pixels} is above --limit-pixels-per-image {limit}")
        return PixelRange(least and min(least, limit), min(most or limit, limit))


def overridden(pixels: PixelRange, min_pixels: Any = None, max_pixels: Any = None) -> PixelRange:
    check_count("min_pixels", min_pixels, MAX_RESIZED_PIXELS)
    check_count("max_pixels", max_pixels, MAX_RESIZED_PIXELS)
    if min_pixels and max_pixels and min_pixels > max_pixels:
        raise OptionError(f"min_pixels {min_pixels} is above max_pixels {max_pixels}")
    least, most = min_pixels or pixels.min_pixels, max_pixels or pixels.max_pixels
    if least and most and least > most:  # the bound that was given moves the one that was not
        least = most = min_pixels or max_pixels
    return PixelRange(least, most)


def _known(families: Mapping[str, T], name: str) -> T:
    if name not in families:
        raise PackageError(f"this runtime lacks the vision family {name}; upgrade it")
    return families[name]
