"""Turns a file's bytes into the upright RGB picture that a person sees in a viewer."""

import io
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from aotpack.runtime.images.errors import ImageError

MAX_PIXELS = 210_000_000  # the largest phone cameras make 200 million

# Not through Image.open: its own limit is lower, and is one setting for the whole process.
_READERS: dict[bytes, tuple[str, Callable[[Any], Image.Image]]] = {
    rb"\xff\xd8\xff": ("JPEG", JpegImageFile),
    rb"\x89PNG": ("PNG", PngImageFile),
    rb"RIFF....WEBP": ("WebP", WebPImageFile),
    rb"GIF8[79]a": ("GIF", GifImageFile),
    rb"BM": ("BMP", BmpImageFile),
    rb"II[*+]\x00|MM\x00[*+]": ("TIFF", TiffImageFile),
}
_UNSUPPORTED = {
    rb"....ftyp(hei|hev|mif1|msf1)": "HEIC",
    rb"....ftypavi": "AVIF",
    rb"....(ftyp|moov)|\x1a\x45\xdf\xa3|RIFF....AVI |FLV|\x00\x00\x01\xba": "video",
    rb"\xff\x0a|....JXL ": "JPEG XL",
    rb"%PDF": "PDF",
    rb".{0,500}<svg": "SVG",
}


def decode(data: bytes) -> Image.Image:
    """Of several frames or pages, the first."""
    for signature, (name, reader) in _READERS.items():
        if re.match(signature, data, re.DOTALL):
            try:
                return _to_rgb(reader(io.BytesIO(data)))
            except ImageError:
                raise
            except Exception as error:  # each of Pillow's readers fails in ways of its own
                raise ImageError(f"it is an unreadable {name} image ({error})") from None
    kind = next(
        (name for sign, name in _UNSUPPORTED.items() if re.match(sign, data, re.DOTALL)), ""
    )
    problem = (
        f"{kind} is not supported" if kind else "it is not an image" if data else "it is empty"
    )
    formats = ", ".join(name for name, _ in _READERS.values())
    raise ImageError(f"{problem}; the supported image formats are {formats}")


def copy_as_rgb(image: Image.Image) -> Image.Image:
    """For an image that a program has opened itself, and may not have read yet."""
    try:
        return _to_rgb(image.copy())
    except (OSError, ValueError) as error:
        raise ImageError(f"it is unreadable ({error})") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    """May change `image`."""
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ImageError(
            f"it has {image.width}x{image.height} pixels, and the limit is {MAX_PIXELS:,}"
        )
    image.load()
    with suppress(Exception):  # broken metadata does not spoil the picture
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        foreground = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(foreground, mask=foreground)
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey at 255, which turns nearly all of it white."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    peak = float(values.max())
    # The 32-bit modes declare no range, so they get the smallest usual one that holds them.
    ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((limit for limit in ranges if peak <= limit), peak)
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
