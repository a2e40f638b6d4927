"""Reads a video's timing from its packets, and then decodes only the frames that are wanted."""

from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer
from av.video.frame import VideoFrame
from av.video.stream import VideoStream
from PIL.Image import Image, Transpose

from aotpack.runtime.inputs.images.errors import ImageError
from aotpack.runtime.inputs.images.formats import is_video
from aotpack.runtime.inputs.images.video.family import Timeline

MAX_SECONDS = 4 * 3600
MAX_FRAMES = 1_000_000
MAX_FRAME_PIXELS = 8192 * 4352
MAX_DECODED_PIXELS = 250_000_000_000  # every frame of an hour at 1080p
# A recording of a call or a screen may grow after its first frame.
_GROWN_FRAME_PIXELS = 1920 * 1088
_JITTER_SECONDS = 0.02  # a frame may be this late, and still count as on time
_THREADS = 4
# For each pixel of a frame: 16 reference frames of 10 bits, the threads' own, and the RGB copies.
_DECODER_BYTES = 80
_PACKET_BYTES = 120  # the demuxer's index, and ours

_FORMATS = "MP4, MOV, WebM, MKV and GIF"
_CODECS = "h264,hevc,vp8,vp9,libdav1d,mpeg4,h263,mpeg2video,prores,mjpeg,gif,png,ffv1,qtrle"
# The file comes as an object, and nothing in it may open another file or an address.
_CLOSED = {"format_whitelist": "mov,matroska,gif", "protocol_whitelist": "none"}
# By the signs of the display matrix's first two rows.
_TRANSPOSES = {
    (0, 1, -1, 0): Transpose.ROTATE_270,
    (-1, 0, 0, -1): Transpose.ROTATE_180,
    (0, -1, 1, 0): Transpose.ROTATE_90,
    (-1, 0, 0, 1): Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Transpose.TRANSPOSE,
    (0, -1, -1, 0): Transpose.TRANSVERSE,
}


class VideoFile:
    """Its packets are counted, since a header may lack the length, as a browser's does."""

    def __init__(self, open_file: Callable[[], BinaryIO]) -> None:
        self._open_file = open_file
        with self._opened() as (container, stream):
            self.size = stream.width, stream.height  # which its rotation may yet swap
            if not 0 < stream.width * stream.height <= MAX_FRAME_PIXELS:
                raise ImageError(
                    f"it has {stream.width}x{stream.height} pixels, and the limit is "
                    f"{MAX_FRAME_PIXELS:,}"
                )
            _check_length((container.duration or 0) / av.time_base, stream.frames)
            self._index(container, stream)
        self._largest_frame = max((self.size[0] + 128) * (self.size[1] + 128), _GROWN_FRAME_PIXELS)
        self.index_bytes = _PACKET_BYTES * len(self._times)
        self.decoding_bytes = _DECODER_BYTES * self._largest_frame

    def frames(self, indices: Sequence[int]) -> Iterator[Image | None]:
        """Those frames of the timeline, upright. None comes for each that is only decoded."""
        wanted, is_needed = self._packets_for(indices)
        shown = None
        for frame in self._decode(is_needed):
            while shown and wanted and wanted[0] < (frame.pts or 0):
                wanted.popleft()
                yield _upright(shown)
            shown = frame
            yield None
        if shown is None:
            raise ImageError("it has no frame that can be decoded")
        yield from (_upright(shown) for _ in wanted)

    def _index(self, container: InputContainer, stream: VideoStream) -> None:
        """Packets are numbered in the file's order, which is not that in which they are shown."""
        times, keys, shown, end = array("q"), array("q"), array("q"), -(1 << 63)
        for packet in _packets(container, stream):
            if packet.pts is None or packet.is_corrupt:
                raise ImageError(f"it is damaged or cut short at frame {len(times) + 1}")
            if packet.is_keyframe:
                keys.append(len(times))
            if not packet.is_discard:  # which a trimmed video keeps, only to decode from
                shown.append(len(times))
                end = max(end, packet.pts + (packet.duration or 1))
            times.append(packet.pts)
            _check_length(0, len(times))
        if len(times) < min(stream.frames, len(stream.index_entries)):
            raise ImageError(f"it is cut short, after {len(times)} of its {stream.frames} frames")
        if not shown or not keys:
            raise ImageError("it has no frame that can be decoded")
        self._times, self._keys = np.array(times), np.array(keys)
        self._shown = np.array(shown)[np.argsort(self._times[shown], kind="stable")]
        assert stream.time_base
        self._tick, ticks = float(stream.time_base), end - times[self._shown[0]]
        self.timeline = _timeline(len(shown), ticks * stream.time_base, stream.average_rate)

    def _packets_for(self, indices: Sequence[int]) -> tuple[deque[int], "np.ndarray"]:
        """The wanted frames' times, and for each packet whether one of them depends on it."""
        fps = self.timeline.fps
        seconds = np.array(indices) / fps + min(0.5 / fps, _JITTER_SECONDS)
        times = self._times[self._shown[0]] + seconds / self._tick
        packets = self._shown[np.searchsorted(self._times[self._shown], times, "right") - 1]
        # By time, since a frame that follows a keyframe and is shown before it needs the last one.
        keys = np.searchsorted(self._times[self._keys], self._times[packets], "right") - 1
        is_needed = np.zeros(len(self._times), bool)
        for key, packet in zip(self._keys[keys.clip(0)], packets, strict=True):
            is_needed[key : max(key, packet) + 1] = True
        if is_needed.sum() * self.size[0] * self.size[1] > MAX_DECODED_PIXELS:
            raise ImageError(
                f"its sampled frames depend on {is_needed.sum():,} frames, which is over the limit "
                f"of {MAX_DECODED_PIXELS:,} pixels to decode. Lower fps or num_frames."
            )
        return deque(self._times[packets].tolist()), np.trim_zeros(is_needed, "b")

    def _decode(self, is_needed: "np.ndarray") -> Iterator[VideoFrame]:
        """It reads past the other packets and never seeks, which not every file allows."""
        with self._opened() as (container, stream):
            codec = stream.codec_context
            codec.options = {"max_pixels": str(self._largest_frame)}
            codec.thread_type, codec.thread_count = "AUTO", _THREADS
            ends = is_needed & ~np.append(is_needed[1:], False)
            for needed, is_last, packet in zip(
                is_needed, ends, _packets(container, stream), strict=False
            ):
                if needed:
                    yield from codec.decode(packet)
                if is_last:
                    yield from codec.decode(None)
                    codec.flush_buffers()

    @contextmanager
    def _opened(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        options = {"codec_whitelist": _CODECS, "max_pixels": str(MAX_FRAME_PIXELS), **_CLOSED}
        with self._open_file() as file:
            head = file.read(64)
            if not is_video(head) and not head.startswith(b"GIF8"):
                problem = "it is not a video" if head else "it is empty"
                raise ImageError(f"{problem}; the supported video formats are {_FORMATS}")
            file.seek(0)
            try:
                with av.open(file, "r", options=options, metadata_errors="ignore") as container:
                    yield container, _video_stream(container)
            except MemoryError:
                raise
            except av.FFmpegError as error:
                raise ImageError(f"it is damaged or cut short ({error.strerror})") from None


def _video_stream(container: InputContainer) -> VideoStream:
    stream = container.streams.best("video")
    if not isinstance(stream, VideoStream):
        raise ImageError("it has no video track")
    codec = stream.codec_context
    if codec is None or codec.name not in _CODECS.split(","):
        raise ImageError("its codec is not supported; save it as H.264, HEVC, VP9 or AV1")
    return stream


def _packets(container: InputContainer, stream: VideoStream) -> Iterator["av.Packet[VideoStream]"]:
    return (packet for packet in container.demux(stream) if packet.size)


def _check_length(seconds: float, frames: int) -> None:
    if seconds > MAX_SECONDS:
        raise ImageError(f"it lasts {seconds:,.0f} seconds, and the limit is {MAX_SECONDS:,}")
    if frames > MAX_FRAMES:
        raise ImageError(f"it has more frames than the limit of {MAX_FRAMES:,}")


def _timeline(frames: int, seconds: Fraction, stated_fps: Fraction | None) -> Timeline:
    """The stated rate is exact where times are rounded, and is taken if it agrees with them."""
    _check_length(float(seconds), frames)
    if stated_fps and abs(seconds * stated_fps - frames) < 0.5:
        seconds = frames / stated_fps
    return Timeline(frames, float(frames / seconds), float(seconds))


def _upright(frame: VideoFrame) -> Image:
    image: Image = frame.to_image()  # type: ignore[no-untyped-call]
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    signs = np.sign(np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]])
    transpose = _TRANSPOSES.get(tuple(signs.tolist()))
    return image if transpose is None else image.transpose(transpose)
