"""SmolVLM2 makes one tile of each frame, and tells their times in words."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
from PIL.Image import Image

from aotpack.runtime.inputs.images.errors import needing_media
from aotpack.runtime.inputs.images.families.idefics3 import Idefics3, fit
from aotpack.runtime.inputs.images.family import Layout, Piece, PixelRange
from aotpack.runtime.inputs.images.video.family import Timeline
from aotpack.runtime.params.video import VideoOptions
from aotpack.runtime.targets import Array

# The model was trained on these words.
OPENING = (
    "You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"
)
_BEFORE_FRAME = "\nFrame from {:02.0f}:{:02.0f}:"


class SmolVLMVideo:
    def __init__(
        self, settings: Mapping[str, Any], timeline: Timeline, options: VideoOptions
    ) -> None:
        self._settings, self._timeline, self._images = settings, timeline, Idefics3(settings)
        self._tile: int = settings["tile_size"]
        fps, most = options.fps or settings["fps"], options.num_frames or settings["num_frames"]
        if options.max_video_pixels:  # a frame cannot shrink
            most = min(most, options.max_video_pixels // self._tile**2)
        first, last = 0, timeline.frames - 1
        if timeline.seconds - 2 > most * fps:  # a long one loses a second at each end
            first, last = int(timeline.fps), min(int(timeline.frames - timeline.fps), last)
        count = max(1, min(round(fps * timeline.seconds), most))
        places = np.linspace(first, last, count, dtype=int)
        self.indices: Sequence[int] = np.unique(places).tolist()

    def layout(self, size: tuple[int, int], pixels: PixelRange) -> Layout:
        count, tokens = len(self.indices), self._images.tokens_across**2
        fitted = fit(size, self._settings["longest_edge"])
        return Layout(fitted, count * self._tile**2, count * tokens)

    def resize(self, frame: Image, layout: Layout) -> Image:
        resample = self._settings["resample"]
        return frame.resize(layout.size, resample).resize((self._tile, self._tile), resample)

    def arrange(self, frames: Array, token: str) -> tuple[list[Piece], str]:
        with needing_media("video"):
            from num2words import num2words

        length = timedelta(seconds=int(self._timeline.seconds))
        text, side = (
            OPENING.format(count=num2words(len(frames)), length=length),
            self._images.tokens_across,
        )
        for index in self.indices:
            time = divmod(int(index / self._timeline.fps), 60)
            text += _BEFORE_FRAME.format(*time) + self._images.whole_image_text(token)
        return [Piece(frame, (side, side)) for frame in frames], text + "\n\n"

    def tower_inputs(self, piece: Piece) -> dict[str, Array]:
        return self._images.tower_inputs(piece)
