"""Decodes a video's wanted frames, and as few others as it can."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import av
import numpy as np
from av.video.frame import VideoFrame
from PIL import Image

from aotpack.runtime.inputs.images.decode import decode
from aotpack.runtime.inputs.images.errors import MediaError
from aotpack.runtime.inputs.images.video.container import packets_of, video_stream
from aotpack.runtime.inputs.images.video.packet_index import PacketIndex
from aotpack.runtime.targets import Array

MAX_DECODED_PIXELS = 250_000_000_000  # every frame of an hour at 1080p
# A recording of a call or a screen may grow after its first frame.
_GROWN_FRAME_PIXELS = 2048 * 1280
_THREADS = 4
# For each pixel of a frame: 16 reference frames of 10 bits, the threads' own, and the RGB copies.
_DECODER_BYTES = 80
_PACKET_BYTES = 120  # the demuxer's index, and ours
# By the signs of the display matrix's first two rows.
_TRANSPOSES = {
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}

# None comes for each frame that is decoded, so that a caller can stop between any two.
Steps = Iterator[Image.Image | None]


class VideoFile:
    def __init__(self, open_file: Callable[[], BinaryIO]) -> None:
        self._open_file = open_file
        with video_stream(open_file) as stream:
            codec = stream.codec_context
            self.size = codec.width, codec.height  # which its rotation may yet swap
            self._index = PacketIndex(stream)
        self.timeline = self._index.timeline
        self._largest_frame = max((self.size[0] + 128) * (self.size[1] + 128), _GROWN_FRAME_PIXELS)
        self.index_bytes = _PACKET_BYTES * len(self._index.times)
        self.decoding_bytes = _DECODER_BYTES * self._largest_frame

    def frames(self, indices: Sequence[int]) -> Steps:
        """Those frames of the timeline, upright."""
        packets = self._index.packets_at(indices)
        times = deque(self._index.times[packets].tolist())
        for time, frame in self._decode(self._index.needed_for(packets)):
            while times and times[0] == time and not frame.is_corrupt:
                times.popleft()
                yield _upright(frame)
            if not times or times[0] <= time:
                break
            yield None
        # Not every keyframe is a whole picture: H.264's intra refresh only begins one.
        if times:
            yield from self._without_skipping(times, int(packets.max()))

    def _without_skipping(self, times: deque[int], last_packet: int) -> Steps:
        """A frame that never comes, such as a hidden one of VP8, leaves the last one on show."""
        on_show = None
        for time, frame in self._decode(np.ones(last_packet + 1, bool)):
            while on_show and times and times[0] < time:
                times.popleft()
                yield _upright(on_show)
            on_show = frame
            yield None
        if on_show is None:
            raise MediaError("it has no frame that can be decoded")
        yield from (_upright(on_show) for _ in times)

    def _decode(self, is_needed: Array) -> Iterator[tuple[int, VideoFrame]]:
        """It reads past the other packets and never seeks, which not every file allows."""
        if is_needed.sum() * self.size[0] * self.size[1] > MAX_DECODED_PIXELS:
            raise MediaError(
                f"its sampled frames depend on {is_needed.sum():,} frames, which is over the limit "
                f"of {MAX_DECODED_PIXELS:,} pixels to decode. Lower fps or num_frames."
            )
        ends_run = is_needed & ~np.append(is_needed[1:], False)
        with video_stream(self._open_file) as stream:
            codec = stream.codec_context
            codec.options = {"max_pixels": str(self._largest_frame)}
            codec.thread_type, codec.thread_count = "AUTO", _THREADS
            for needed, is_last, packet in zip(
                is_needed, ends_run, packets_of(stream), strict=False
            ):
                try:
                    frames = codec.decode(packet) if needed else []
                    if is_last:
                        frames += codec.decode(None)
                        codec.flush_buffers()
                except av.ArgumentError:  # which is all that the decoder says of its limit
                    raise MediaError(
                        f"it is damaged, or its frames grow past {self._largest_frame:,} pixels"
                    ) from None
                yield from ((frame.pts, frame) for frame in frames if frame.pts is not None)


def _upright(frame: VideoFrame) -> Image.Image:
    if frame.is_corrupt:
        raise MediaError(f"it is damaged at {frame.time:.1f} seconds")
    has_alpha = frame.format.has_palette or any(x.is_alpha for x in frame.format.components)
    try:
        image = Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24"))
    except MemoryError:
        raise
    except av.FFmpegError:
        raise MediaError("its colour space is not supported") from None
    image = decode(image) if has_alpha else image  # which lays it on white
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    signs = np.sign(np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]])
    transpose = _TRANSPOSES.get(tuple(signs.tolist()))
    return image if transpose is None else image.transpose(transpose)
