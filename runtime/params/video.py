"""What a build, a run or a request may say about its videos."""

from typing import Any, NamedTuple

from aotpack.runtime.errors import OptionError

MAX_FPS = 240
MAX_SAMPLED_FRAMES = 2048
MAX_VIDEO_PIXELS = 1 << 30
VIDEO_FLAGS = "--fps, --num-frames and --max-video-pixels"


class VideoOptions(NamedTuple):
    """None leaves a choice to the model."""

    fps: float | None = None
    num_frames: int | None = None  # beside `fps`, the most that are taken
    max_video_pixels: int | None = None  # in all frames together

    def overridden(
        self, fps: Any = None, num_frames: Any = None, max_video_pixels: Any = None
    ) -> "VideoOptions":
        """`fps` and `num_frames` are one choice, so either replaces both."""
        if fps is not None and (type(fps) not in (int, float) or not 0 < fps <= MAX_FPS):
            raise OptionError(f"fps must be above 0 and at most {MAX_FPS}, not {fps!r}")
        check_count("num_frames", num_frames, MAX_SAMPLED_FRAMES)
        check_count("max_video_pixels", max_video_pixels, MAX_VIDEO_PIXELS)
        if not (fps or num_frames):
            fps, num_frames = self.fps, self.num_frames
        return VideoOptions(fps, num_frames, max_video_pixels or self.max_video_pixels)


def check_count(name: str, value: Any, most: int) -> None:
    if value is not None and (type(value) is not int or not 1 <= value <= most):
        raise OptionError(f"{name} must be from 1 to {most}, not {value!r}")
