"""One video of a request."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from aotpack.runtime.inputs.images.errors import needing_media
from aotpack.runtime.inputs.images.media import (
    ALLOCATOR_SLACK,
    LayoutOfSize,
    Media,
    resizing_memory,
)
from aotpack.runtime.inputs.images.settings import MediaOptions, MediaSettings
from aotpack.runtime.inputs.messages import MediaSource
from aotpack.runtime.targets import Array

if TYPE_CHECKING:
    from aotpack.runtime.inputs.images.video.file import VideoFile


class Clip(Media):
    def __init__(self, source: MediaSource, settings: MediaSettings, options: MediaOptions) -> None:
        super().__init__(source)
        self._settings, self._options, self._spec = settings, options, settings.vision["video"]
        self.token_id = self._spec["token_id"]

    def tower_inputs(self, index: int) -> dict[str, Array]:
        return self._family.tower_inputs(self.pieces[index])

    def _read(self) -> Iterator[None]:
        with needing_media("video"):
            from aotpack.runtime.inputs.images.video.file import VideoFile

        open_file, held_bytes = self._settings.policy.opener(self.source.value)
        video = VideoFile(open_file)
        self._family = self._settings.video_family(video.timeline, self._options.video)
        layout_of = self._settings.bounded(self._family.layout, self._options.frame_pixels)
        layout = layout_of(video.size)  # a turned one has as many pixels and tokens
        self.least_tokens, self.piece_bytes = layout.tokens, 3 * layout.pixels
        self.file_bytes = held_bytes + video.index_bytes
        peak = video.decoding_bytes + resizing_memory(video.size, layout.size)
        self.working_bytes = int(peak * ALLOCATOR_SLACK)
        return self._preprocess(video, layout_of)

    def _preprocess(self, video: "VideoFile", layout_of: LayoutOfSize) -> Iterator[None]:
        """A frame is resized as soon as it is decoded, so only one is ever of the full size."""
        family, frames, count = self._family, np.empty(0), 0
        for image in video.frames(family.indices):
            if image:
                if not count:
                    is_turned = (image.width > image.height) != (video.size[0] > video.size[1])
                    layout = layout_of(video.size[::-1] if is_turned else video.size)
                resized = np.asarray(family.resize(image, layout))
                if not count:
                    frames = np.empty((len(family.indices), *resized.shape), np.uint8)
                frames[count], count = resized, count + 1
            yield
        self._add(*family.arrange(frames, self._spec["token"]))
