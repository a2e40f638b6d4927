"""Qwen-VL encodes a video's frames in pairs, each pair like one image."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL.Image import Image

from aotpack.runtime.inputs.images.families.qwen_vl import QwenVL
from aotpack.runtime.inputs.images.family import Layout, Piece, PixelRange
from aotpack.runtime.inputs.images.video.family import Timeline
from aotpack.runtime.params.video import VideoOptions
from aotpack.runtime.targets import Array

START, END = "<|vision_start|>", "<|vision_end|>"


class Qwen2Video:
    """Qwen2-VL and Qwen2.5-VL. Pairs form one run of tokens, whose positions tell the time."""

    def __init__(
        self, settings: Mapping[str, Any], timeline: Timeline, options: VideoOptions
    ) -> None:
        self._settings, self._timeline, self._images = settings, timeline, QwenVL(settings)
        self._pair: int = settings["frames"]
        self._most_pixels = options.max_video_pixels or settings["max_video_pixels"]
        fps, count = settings["fps"], settings["num_frames"]
        if options.fps or options.num_frames:
            fps, count = options.fps, options.num_frames
        if fps:
            wanted = max(int(timeline.frames / timeline.fps * fps), settings["min_frames"])
            count = min(wanted, count or settings["max_frames"], timeline.frames)
        self.indices: Sequence[int] = self._sample(count, is_by_rate=bool(fps)).tolist()
        self._pairs = math.ceil(len(self.indices) / self._pair)

    def layout(self, size: tuple[int, int], pixels: PixelRange) -> Layout:
        frame = self._frame_layout(size, pixels)
        frames = self._pairs * self._pair
        return Layout(frame.size, frame.pixels * frames, frame.tokens * self._pairs)

    def resize(self, frame: Image, layout: Layout) -> Image:
        return frame.resize(layout.size, self._settings["resample"])

    def arrange(self, frames: Array, token: str) -> tuple[list[Piece], str]:
        step = np.float32(1)
        if per_second := self._settings["tokens_per_second"]:
            sampled_fps = len(frames) / self._timeline.frames * self._timeline.fps
            step = np.float32(self._pair / sampled_fps) * per_second
        times = (np.arange(self._pairs, dtype=np.float32) * step).astype(int).tolist()
        first, *later = self._paired(frames)
        pieces = [piece._replace(time=time) for piece, time in zip(later, times[1:], strict=True)]
        return [first, *pieces], START + token * math.prod(first.grid) * self._pairs + END

    def tower_inputs(self, piece: Piece) -> dict[str, Array]:
        return self._images.tower_inputs(piece)

    def _sample(self, count: int, is_by_rate: bool) -> Array:
        total = self._timeline.frames
        pairs = count // self._pair if is_by_rate else round(count / self._pair)
        count = max(1, min(pairs, total // self._pair) * self._pair)
        # The processor rounds them to float32, and so finds a whole number just above some.
        return (np.arange(count) * (total / count)).astype(np.float32).astype(int)

    def _frame_layout(self, size: tuple[int, int], pixels: PixelRange) -> Layout:
        share = self._most_pixels and max(1, self._most_pixels // len(self.indices))
        most = min(filter(None, (pixels.max_pixels, share)))
        return self._images.layout(size, PixelRange(min(pixels.min_pixels or 1, most), most))

    def _paired(self, frames: Array) -> list[Piece]:
        down, across = (side // self._images.cell for side in frames.shape[1:3])
        starts = range(0, len(frames), self._pair)
        return [Piece(frames[start : start + self._pair], (down, across)) for start in starts]


class Qwen3Video(Qwen2Video):
    """Qwen3-VL and Qwen3.5. Each pair follows its time in words, and all share one size limit."""

    def arrange(self, frames: Array, token: str) -> tuple[list[Piece], str]:
        pieces, text = self._paired(frames), ""
        times = [index / self._timeline.fps for index in self.indices]
        for piece, start in zip(pieces, range(0, len(times), self._pair), strict=True):
            own = times[start : start + self._pair]
            tokens = token * math.prod(piece.grid)
            text += f"<{(own[0] + own[-1]) / 2:.1f} seconds>{START}{tokens}{END}"
        return pieces, text

    def _sample(self, count: int, is_by_rate: bool) -> Array:
        return np.linspace(0, self._timeline.frames - 1, count).round().astype(int)

    def _frame_layout(self, size: tuple[int, int], pixels: PixelRange) -> Layout:
        frames = self._pairs * self._pair
        least = (pixels.min_pixels or 0) * frames or self._settings["min_video_pixels"]
        most = min(self._most_pixels, (pixels.max_pixels or self._most_pixels) * frames)
        if min(size) < (cell := self._images.cell):
            size = (int(size[0] * (cell / min(size))), int(size[1] * (cell / min(size))))
        return self._images.layout(size, PixelRange(min(least, most), most), frames)
