"""Turns a file's bytes into the upright RGB picture that a person sees in a viewer."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from aotpack.runtime.inputs.images.errors import ImageError
from aotpack.runtime.inputs.images.memory import codec_memory, decoding_memory, is_deep_grey
from aotpack.runtime.inputs.images.png_metadata import without_large_metadata

MAX_PIXELS = 210_000_000  # the largest phone cameras make 200 million
# transformers opens none larger. Such a photo is decoded at half size, and so fits in a gigabyte.
_LARGEST_WHOLE_JPEG = 179_000_000

# Not through Image.open: its own limit is lower, and is one setting for the whole process.
_READERS: dict[bytes, tuple[str, Callable[[bytes], Image.Image]]] = {
    rb"\xff\xd8\xff": ("JPEG", lambda data: JpegImageFile(BytesIO(data))),
    rb"\x89PNG": ("PNG", lambda data: PngImageFile(BytesIO(without_large_metadata(data)))),
    rb"RIFF....WEBP": ("WebP", lambda data: WebPImageFile(BytesIO(data))),
    rb"GIF8[79]a": ("GIF", lambda data: GifImageFile(BytesIO(data))),
    rb"BM": ("BMP", lambda data: BmpImageFile(BytesIO(data))),
    rb"II[*+]\x00|MM\x00[*+]": ("TIFF", lambda data: TiffImageFile(BytesIO(data))),
}
_UNSUPPORTED = {
    rb"....ftyp(hei|hev|mif1|msf1)": "HEIC",
    rb"....ftypavi": "AVIF",
    rb"....(ftyp|moov)|\x1a\x45\xdf\xa3|RIFF....AVI |FLV|\x00\x00\x01\xba": "video",
    rb"\xff\x0a|....JXL ": "JPEG XL",
    rb"%PDF": "PDF",
    rb".{0,500}<svg": "SVG",
}


class Header(NamedTuple):
    """What is known of an image before it is decoded."""

    size: tuple[int, int]  # which its orientation may yet swap
    decoding_bytes: int  # the most memory that `decode` takes


def read_header(data: bytes | Image.Image) -> Header:
    with _explained(data):
        image = _open(data)
        if isinstance(data, Image.Image):
            return Header(image.size, 0)  # a program's own, which no budget covers
        codec_bytes = codec_memory(image, data)  # halving does not lessen this
        image = _halved_if_huge(image)
        return Header(image.size, decoding_memory(image, data, codec_bytes))


def decode(data: bytes | Image.Image) -> Image.Image:
    """Of several frames or pages, the first. A program's own image is left as it is."""
    # Each step rebinds `image`, so that no more than two copies are ever alive.
    with _explained(data):
        image = data.copy() if isinstance(data, Image.Image) else _halved_if_huge(_open(data))
        image.load()
        if isinstance(image, WebPImageFile):
            image = image.copy()  # which leaves its codec's canvases behind
        _turn_upright(image)
        if is_deep_grey(image):
            image = _to_eight_bits(image)
        if image.has_transparency_data:
            image = image.convert("RGBA")
            image = _on_white(image)
        return image if image.mode == "RGB" else image.convert("RGB")


def _open(data: bytes | Image.Image) -> Image.Image:
    image = data if isinstance(data, Image.Image) else _reader(data)[1](data)
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ImageError(
            f"it has {image.width}x{image.height} pixels, and the limit is {MAX_PIXELS:,}"
        )
    return image


def _halved_if_huge(image: Image.Image) -> Image.Image:
    if image.width * image.height > _LARGEST_WHOLE_JPEG:
        image.draft(None, (image.width // 2, image.height // 2))  # other formats ignore this
    return image


def _reader(data: bytes) -> tuple[str, Callable[[bytes], Image.Image]]:
    for signature, reader in _READERS.items():
        if re.match(signature, data, re.DOTALL):
            return reader
    kind = next(
        (name for sign, name in _UNSUPPORTED.items() if re.match(sign, data, re.DOTALL)), ""
    )
    problem = (
        f"{kind} is not supported" if kind else "it is not an image" if data else "it is empty"
    )
    formats = ", ".join(name for name, _ in _READERS.values())
    raise ImageError(f"{problem}; the supported image formats are {formats}")


@contextmanager
def _explained(data: bytes | Image.Image) -> Iterator[None]:
    try:
        yield
    except (ImageError, MemoryError):
        raise
    except Exception as error:  # each of Pillow's readers fails in ways of its own
        if "out of memory" in str(error):  # as a codec says it
            raise MemoryError from None
        if isinstance(data, Image.Image):
            raise ImageError(f"it is unreadable ({error})") from None
        raise ImageError(f"it is an unreadable {_reader(data)[0]} image ({error})") from None


def _turn_upright(image: Image.Image) -> None:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:  # broken metadata does not spoil the picture
        pass


def _on_white(foreground: Image.Image) -> Image.Image:
    image = Image.new("RGB", foreground.size, "white")
    image.paste(foreground, mask=foreground)
    return image


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey at 255, which turns nearly all of it white."""
    values = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    peak = float(values.max())
    # The 32-bit modes declare no range, so they get the smallest usual one that holds them.
    ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((limit for limit in ranges if peak <= limit), peak)
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    values *= 255 / white
    return Image.fromarray(values.round(out=values).clip(0, 255, out=values).astype(np.uint8))
