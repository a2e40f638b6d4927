"""Turns a file's bytes into the upright RGB picture that a person sees in a viewer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from aotpack.runtime.inputs.images import pdf, tiff
from aotpack.runtime.inputs.images.errors import MediaError, needing_media
from aotpack.runtime.inputs.images.formats import image_format
from aotpack.runtime.inputs.images.memory import (
    codec_memory,
    decoding_memory,
    drawing_memory,
    is_deep_grey,
)
from aotpack.runtime.inputs.images.pillow_limit import pillow_limit_at_least
from aotpack.runtime.inputs.images.png_metadata import without_large_metadata

MAX_PIXELS = 210_000_000  # the largest phone cameras make 200 million
# transformers opens none larger. Such a photo is decoded at half size, and so fits in a gigabyte.
_LARGEST_WHOLE_JPEG = 179_000_000

# Not through Image.open, which tries readers of its own choosing and hides why they failed.
_READERS: dict[str, Callable[[bytes], Image.Image]] = {
    "JPEG": lambda data: JpegImageFile(BytesIO(data)),
    "PNG": lambda data: PngImageFile(BytesIO(without_large_metadata(data))),
    "WebP": lambda data: WebPImageFile(BytesIO(data)),
    "GIF": lambda data: GifImageFile(BytesIO(data)),
    "BMP": lambda data: BmpImageFile(BytesIO(data)),
    "AVIF": lambda data: AvifImageFile(BytesIO(data)),
    "HEIC": lambda data: _open_heic(data),
}
_PAGE_COUNTERS = {"PDF": pdf.count_pages, "TIFF": tiff.count_pages}
_KEEP_THEIR_CANVASES = ("WEBP", "AVIF", "HEIF")  # by Pillow's names


class Header(NamedTuple):
    """What is known of an image before it is decoded."""

    size: tuple[int, int]  # which its orientation may yet swap
    decoding_bytes: int  # the most memory that `decode` takes


def is_document(data: bytes) -> bool:
    return image_format(data) in _PAGE_COUNTERS


def page_count(data: bytes) -> int:
    """An animation's frames and a burst's photos are not pages."""
    with _reading(data):
        count = _PAGE_COUNTERS.get(image_format(data))
        return count(data) if count else 1


def read_header(data: bytes | Image.Image, page: int = 0) -> Header:
    with _reading(data):
        if isinstance(data, bytes) and image_format(data) == "PDF":
            return _pdf_header(data, page)
        image = _open(data, page)
        if isinstance(data, Image.Image):
            return Header(image.size, 0)  # a program's own, which no budget covers
        codec_bytes = codec_memory(image, data)  # halving does not lessen this
        image = _halved_if_huge(image)
        return Header(image.size, decoding_memory(image, data, codec_bytes))


def decode(data: bytes | Image.Image, page: int = 0) -> Image.Image:
    """Pages count from 0. Of several frames, the first. A program's own image is left as it is."""
    # Each step rebinds `image`, so that no more than two copies are ever alive.
    with _reading(data):
        if isinstance(data, bytes) and image_format(data) == "PDF":
            _pdf_header(data, page)  # for its limit
            return pdf.draw_page(data, page)
        image = data.copy() if isinstance(data, Image.Image) else _halved_if_huge(_open(data, page))
        image.load()
        if image.format in _KEEP_THEIR_CANVASES:
            image = image.copy()  # which leaves them behind
        _turn_upright(image)
        if is_deep_grey(image):
            image = _to_eight_bits(image)
        if image.has_transparency_data:
            image = image.convert("RGBA")
            image = _on_white(image)
        return image if image.mode == "RGB" else image.convert("RGB")


def _pdf_header(data: bytes, index: int) -> Header:
    page = pdf.measure_page(data, index)
    if (pixels := max((each.pixels for each in page.pictures), default=0)) > MAX_PIXELS:
        raise MediaError(
            f"a picture on page {index + 1} has {pixels:,} pixels, and the limit is {MAX_PIXELS:,}"
        )
    return Header(page.size, drawing_memory(page))


def _open(data: bytes | Image.Image, page: int) -> Image.Image:
    if isinstance(data, Image.Image):
        image = data
    elif (kind := image_format(data)) == "TIFF":
        image = tiff.open_page(data, page)
    else:
        image = _READERS[kind](data)
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise MediaError(
            f"it has {image.width}x{image.height} pixels, and the limit is {MAX_PIXELS:,}"
        )
    return image


def _open_heic(data: bytes) -> Image.Image:
    """Its primary image, which libheif turns upright and rounds to 8 bits of colour."""
    with needing_media("HEIC"):
        from pi_heif import HeifImageFile

    image: Image.Image = HeifImageFile(BytesIO(data))
    return image


def _halved_if_huge(image: Image.Image) -> Image.Image:
    if image.width * image.height > _LARGEST_WHOLE_JPEG:
        image.draft(None, (image.width // 2, image.height // 2))  # other formats ignore this
    return image


@contextmanager
def _reading(data: bytes | Image.Image) -> Iterator[None]:
    """Holds Pillow to our limit, and explains its failures."""
    kind = data.format if isinstance(data, Image.Image) else image_format(data)
    try:
        # Pillow allows an AVIF only half of its limit.
        with pillow_limit_at_least(2 * MAX_PIXELS if kind == "AVIF" else MAX_PIXELS):
            yield
    except (MediaError, MemoryError):
        raise
    except Image.DecompressionBombError:  # a reader's own check, which comes before ours
        raise MediaError(f"it has more pixels than the limit of {MAX_PIXELS:,}") from None
    except Exception as error:  # each of Pillow's readers fails in ways of its own
        if "out of memory" in str(error):  # as a codec says it
            raise MemoryError from None
        if isinstance(data, Image.Image):
            raise MediaError(f"it is unreadable ({error})") from None
        reason = str(error).strip()
        raise MediaError(f"it is an unreadable {kind} file ({reason})") from None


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
