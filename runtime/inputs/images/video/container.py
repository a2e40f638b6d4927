"""Opens a video's file with FFmpeg, in such a way that nothing in it can open anything else."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import av
from av.stream import Disposition
from av.video.stream import VideoStream

from aotpack.runtime.host import return_freed_memory
from aotpack.runtime.inputs.images.errors import MediaError
from aotpack.runtime.inputs.images.formats import is_video

MAX_FRAME_PIXELS = 8192 * 4352

_FORMATS = "MP4, MOV, WebM, MKV and GIF"
_CODECS = "h264,hevc,vp8,vp9,libdav1d,mpeg4,h263,mpeg2video,prores,mjpeg,gif,png,ffv1,qtrle"
_ALLOWED = {
    "format_whitelist": "mov,matroska,gif",
    "protocol_whitelist": "none",  # the file comes as an object
    "codec_whitelist": _CODECS,
    "max_pixels": str(MAX_FRAME_PIXELS),
}
# Older PyAV fails on a tag that is not UTF-8 unless it gets this option. PyAV 19.2 has neither.
_ANY_METADATA: dict[str, Any] = (
    {"metadata_errors": "ignore"} if hasattr(av.container.Container, "metadata_errors") else {}
)
# Matroska's Segment and its length in seven bytes. A live recording leaves that all ones.
_SEGMENT = re.compile(rb"\x1a\x45\xdf\xa3.*?\x18\x53\x80\x67\x01(?!\xff)(.{7})", re.DOTALL)


@contextmanager
def video_stream(open_file: Callable[[], BinaryIO]) -> Iterator[VideoStream]:
    with open_file() as file:
        _check_head(file)
        try:
            with av.open(file, "r", options=dict(_ALLOWED), **_ANY_METADATA) as container:
                return_freed_memory()  # FFmpeg has just rebuilt an MP4's index, and freed the first
                yield _checked(container.streams.best("video"))
        except MemoryError:
            raise
        except av.FFmpegError as error:
            raise MediaError(f"it is damaged or cut short ({error.strerror})") from None
        finally:
            return_freed_memory()  # a long video's index, which would otherwise add to the next


def packets_of(stream: VideoStream) -> Iterator["av.Packet[VideoStream]"]:
    assert isinstance(stream.container, av.container.InputContainer)
    return (packet for packet in stream.container.demux(stream) if packet.size)


def _check_head(file: BinaryIO) -> None:
    head, size = file.read(128), file.seek(0, os.SEEK_END)
    file.seek(0)
    if not is_video(head) and not head.startswith(b"GIF8"):
        problem = "it is not a video" if head else "it is empty"
        raise MediaError(f"{problem}; the supported video formats are {_FORMATS}")
    # FFmpeg would take what is there for the whole.
    if (segment := _SEGMENT.match(head)) and size < segment.end() + int.from_bytes(segment[1]):
        raise MediaError(f"it is cut short, after {size:,} bytes")


def _checked(stream: object) -> VideoStream:
    if not isinstance(stream, VideoStream) or stream.disposition & Disposition.attached_pic:
        raise MediaError("it has no video track")
    codec = stream.codec_context
    if codec is None or codec.name not in _CODECS.split(","):
        raise MediaError("its codec is not supported; save it as H.264, HEVC, VP9 or AV1")
    if not 0 < codec.width * codec.height <= MAX_FRAME_PIXELS:
        raise MediaError(
            f"it has {codec.width}x{codec.height} pixels, and the limit is {MAX_FRAME_PIXELS:,}"
        )
    return stream
