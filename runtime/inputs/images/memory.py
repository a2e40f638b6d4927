"""How many bytes `decode` will take for an image, as its header tells."""

import math

from PIL import ExifTags
from PIL.Image import Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TILELENGTH, TILEWIDTH, TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from aotpack.runtime.inputs.images.pdf import Page

_ONE_BYTE_MODES = ("1", "L", "P")
_COLOUR_BYTES = 4  # for a pixel in Pillow, even of RGB
_DEEP_GREY_BYTES = 16  # the image, its floats, and numpy's masks
_HEIC_SAMPLES = {420: 1.5, 422: 2}  # for a pixel, by its subsampling, and otherwise 3
_PAGE_BYTES = 12  # PDFium's bitmap, a layer for what is transparent, and Pillow's copy
# For a pixel of a picture on a page. Any other takes at most what a progressive JPEG does.
_FILTER_BYTES = {"JPXDecode": 28, "CCITTFaxDecode": 1, "JBIG2Decode": 1}
_OTHER_FILTER_BYTES = 9


def decoding_memory(image: Image, data: bytes, codec_bytes: int) -> int:
    """The peak over its steps, each of which makes a new image from the last."""
    stored = 1 if image.mode in _ONE_BYTE_MODES else _COLOUR_BYTES
    steps = [
        2 * stored if _may_be_turned(image, data) else 0,
        _DEEP_GREY_BYTES if is_deep_grey(image) else 0,
        2 * _COLOUR_BYTES if image.has_transparency_data else 0,
        stored + _COLOUR_BYTES if image.mode != "RGB" else 0,
    ]
    pixels = image.width * image.height
    return max(pixels * stored + codec_bytes, pixels * max(steps))


def codec_memory(image: Image, data: bytes) -> int:
    pixels = image.width * image.height
    if isinstance(image, JpegImageFile) and _has_several_scans(image, data):
        samples = [across * down for _, across, down, _ in image.layer]
        return 2 * pixels * sum(samples) // max(samples)  # all of its coefficients
    if isinstance(image, WebPImageFile):  # two canvases, and a copy
        return 12 * pixels
    if isinstance(image, TiffImageFile):  # one strip or tile, at up to 16 bits a channel
        tile = math.prod(image.tag_v2.get(tag, 0) for tag in (TILEWIDTH, TILELENGTH))
        return (1 if image.mode in _ONE_BYTE_MODES else 8) * max(pixels, int(tile))
    if image.format == "AVIF":  # its planes, whose depth Pillow does not tell, and two copies
        return (18 if image.has_transparency_data else 14) * pixels
    if image.format == "HEIF":  # its planes, as they are decoded, turned and converted
        planes = _HEIC_SAMPLES.get(image.info.get("chroma", 0), 3) + image.has_transparency_data
        depth = 2 if image.info["bit_depth"] > 8 else 1
        return int(max(7, 3 * planes * depth - 2) * pixels)
    return 0


def drawing_memory(page: Page) -> int:
    """Its fonts and its list of shapes come on top, since nothing tells their size."""
    total = _PAGE_BYTES * math.prod(page.size)
    for pixels, filters in page.pictures:
        total += pixels * _FILTER_BYTES.get(filters[-1] if filters else "", _OTHER_FILTER_BYTES)
    return total


def is_deep_grey(image: Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _may_be_turned(image: Image, data: bytes) -> bool:
    if isinstance(image, PngImageFile):  # whose `getexif` would decode it
        return any(name in data for name in (b"eXIf", b"exif", b"com.adobe.xmp"))
    try:
        return bool(image.getexif().get(ExifTags.Base.Orientation, 1) != 1)
    except Exception:  # broken metadata does not spoil the picture
        return True


def _has_several_scans(image: JpegImageFile, data: bytes) -> bool:
    """Pillow has read just past the first scan's header, which counts the channels in it."""
    assert image.fp
    channels_in_scan = data[data.rindex(b"\xff\xda", 0, image.fp.tell()) + 4]
    return "progressive" in image.info or channels_in_scan < image.layers
