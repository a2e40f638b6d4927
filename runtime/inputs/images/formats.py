"""Tells a file's format by its first bytes, whatever its name."""

import re

from aotpack.runtime.inputs.images.errors import MediaError

# The first that matches counts: AVIF, HEIC and MP4 share one container.
_IMAGES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "AVIF": rb"....ftyp(m[is]f1(....){1,8})?avi[fs]",
    "HEIC": rb"....ftyp(hei|hev|m[is]f1)",
    "PDF": rb".{0,1024}%PDF-",  # viewers allow for a mail's or a server's leavings before it
}
_UNSUPPORTED = {
    "audio": rb"....ftypM4[ABP] ",
    "a camera's raw file": rb"....ftypcrx ",
    "this kind of video": rb"RIFF....AVI |FLV|\x00\x00\x01\xba",
    "JPEG XL": rb"\xff\x0a|....JXL ",
    "SVG": rb".{0,500}<svg",
}
# An old MOV starts with any atom, whose length keeps text from passing for one.
_VIDEO = rb"....ftyp|[\x00-\x1f]...(moov|mdat|wide|free|skip)|\x1a\x45\xdf\xa3"


def is_video(data: bytes) -> bool:
    """MP4, MOV, WebM or MKV. A GIF may be either, and counts as an image."""
    return bool(re.match(_VIDEO, data, re.DOTALL)) and not _match(_IMAGES | _UNSUPPORTED, data)


def image_format(data: bytes) -> str:
    if name := _match(_IMAGES, data):
        return name
    if is_video(data):
        raise MediaError("it is a video; send it as a video, and not as an image")
    kind = _match(_UNSUPPORTED, data)
    problem = (
        f"{kind} is not supported" if kind else "it is not an image" if data else "it is empty"
    )
    raise MediaError(f"{problem}; the supported image formats are {', '.join(_IMAGES)}")


def _match(signatures: dict[str, bytes], data: bytes) -> str | None:
    matches = (name for name, sign in signatures.items() if re.match(sign, data, re.DOTALL))
    return next(matches, None)
