import struct
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from aotpack.runtime.inputs.images.decode import decode, read_header
from aotpack.runtime.inputs.images.errors import MediaError
from aotpack.runtime.inputs.images.pillow_limit import pillow_limit_at_least
from support.documents import heic
from support.pictures import noise, saved

Turn = Image.Transpose
COLOURS = [[(255, 0, 0), (0, 255, 0), (0, 0, 255)], [(0, 0, 0), (128, 128, 128), (255, 255, 0)]]
PICTURE = Image.fromarray(np.array(COLOURS, np.uint8)).resize((96, 64), Image.Resampling.NEAREST)


def assert_looks_like(data, expected):
    decoded = decode(data)
    assert (decoded.mode, decoded.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(decoded, float) - np.asarray(expected.convert("RGB"))).mean() < 6


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *((kind, "RGB") for kind in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF")),
        *(("JPEG", "CMYK"), ("TIFF", "CMYK"), ("GIF", "P"), ("PNG", "P"), ("BMP", "P")),
        *(("JPEG", "L"), ("PNG", "LA"), ("PNG", "1"), ("TIFF", "RGBA")),
    ],
)
def test_each_format_and_mode(kind, mode):
    picture = PICTURE.quantize(8) if mode == "P" else PICTURE.convert(mode)
    assert_looks_like(saved(picture, kind), picture)


@pytest.mark.parametrize(
    ("kind", "dtype", "white"),
    [
        ("PNG", "<u2", 65535),
        ("TIFF", "<u2", 65535),
        ("TIFF", ">u2", 65535),
        ("TIFF", "<i4", 65535),
        ("TIFF", "<f4", 1),
    ],
)
def test_deep_grey_is_scaled_and_not_clipped(kind, dtype, white):
    grey = PICTURE.convert("L")
    deep = Image.fromarray((np.asarray(grey) / 255 * white).astype(dtype))
    assert_looks_like(saved(deep, kind), grey)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
@pytest.mark.parametrize(
    ("orientation", "as_stored"),
    list(
        enumerate(
            [
                None,
                Turn.FLIP_LEFT_RIGHT,
                Turn.ROTATE_180,
                Turn.FLIP_TOP_BOTTOM,
                Turn.TRANSPOSE,
                Turn.ROTATE_90,
                Turn.TRANSVERSE,
                Turn.ROTATE_270,
            ],
            start=1,
        )
    ),
)
def test_every_exif_orientation_gives_the_upright_picture(kind, orientation, as_stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = PICTURE if as_stored is None else PICTURE.transpose(as_stored)
    data = heic(stored, exif=exif.tobytes()) if kind == "HEIC" else saved(stored, kind, exif=exif)
    assert_looks_like(data, PICTURE)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_broken_exif_does_not_spoil_the_picture():
    assert_looks_like(saved(PICTURE, "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"), PICTURE)


@pytest.mark.parametrize(
    ("kind", "options"), [("PNG", {}), ("WEBP", {"lossless": True, "exact": True}), ("TIFF", {})]
)
def test_what_is_under_transparent_pixels_is_not_seen(kind, options):
    picture = noise(8, 4).convert("RGBA")
    picture.putalpha(0)
    picture.putpixel((0, 0), (0, 0, 0, 255))
    picture.putpixel((1, 0), (0, 0, 0, 51))
    pixels = np.asarray(decode(saved(picture, kind, **options))).reshape(-1, 3)
    assert pixels.tolist() == [[0] * 3, [204] * 3] + [[255] * 3] * 30


@pytest.mark.parametrize(
    ("kind", "mode"), [("GIF", "P"), ("PNG", "P"), ("PNG", "L"), ("PNG", "I;16")]
)
def test_a_transparent_colour_becomes_white(kind, mode):
    assert (
        decode(saved(Image.new(mode, (2, 2), 0), kind, transparency=0)).getpixel((0, 0))
        == (255,) * 3
    )


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "TIFF", "PNG", "MPO"])
def test_of_several_frames_the_first_is_used(kind):
    assert_looks_like(saved(PICTURE, kind, save_all=True, append_images=[noise(96, 64)]), PICTURE)


def png_claiming(width, height):
    whole = saved(noise(9, 9))
    header = b"IHDR" + struct.pack(">II", width, height) + whole[24:29]
    return whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"<html>", "not an image"),
        (saved(noise(64, 64), "JPEG")[:900], "unreadable JPEG"),
        (saved(noise(64, 64))[:900], "unreadable PNG"),
        (b"BMW", "unreadable BMP"),
        (b"\0\0\0\x18ftypheic", "unreadable HEIC"),
        (b"\0\0\0\x18ftypavif", "unreadable AVIF"),
        (b"%PDF-1.7\n", "unreadable PDF"),
        (b"RIFF\0\0\0\0AVI LIST", "this kind of video is not supported"),
        (b"\0\0\0\x18ftypmp42", "send it as a video"),
        (b'<?xml version="1.0"?>\n<svg>', "SVG is not supported"),
        (png_claiming(15000, 15000), "15000x15000 pixels, and the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_used_is_named(data, message):
    with pytest.raises(MediaError, match=message):
        decode(data)


def test_the_largest_phone_photo_is_within_the_limit():
    assert decode(saved(Image.new("1", (16320, 12240)))).size == (16320, 12240)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_only_our_limit_counts_and_the_app_keeps_pillows(kind, monkeypatch):
    data = saved(PICTURE, kind, lossless=True, compression="tiff_lzw" if kind == "TIFF" else None)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    monkeypatch.setattr("aotpack.runtime.inputs.images.decode.MAX_PIXELS", 96 * 64)
    assert read_header(data).size == decode(data).size == (96, 64)
    assert Image.MAX_IMAGE_PIXELS == 100

    monkeypatch.setattr("aotpack.runtime.inputs.images.decode.MAX_PIXELS", 1000)
    with pytest.raises(MediaError, match=r"pixels.* the limit (is|of) 1,000"):
        decode(data)
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.parametrize(("own", "meanwhile"), [(100, 200), (500, 500), (None, None)])
def test_pillows_limit_stays_lifted_until_the_last_read_ends(own, meanwhile, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", own)
    first, second = pillow_limit_at_least(400), pillow_limit_at_least(200)
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        during = Image.MAX_IMAGE_PIXELS
    assert (during, Image.MAX_IMAGE_PIXELS) == (meanwhile, own)


def with_metadata(kind, text):
    info = PngImagePlugin.PngInfo()
    if kind == "zTXt":
        info.add_text("Raw profile type xmp", text, zip=True)
    else:
        info.add_itxt("XML:com.adobe.xmp", text, zip=kind == "iTXt")
    return {"pnginfo": info}


@pytest.mark.parametrize(
    "options",
    [
        {"icc_profile": bytes(2_000_000)},
        *(with_metadata(kind, " " * 2_000_000) for kind in ("zTXt", "iTXt", "plain iTXt")),
    ],
    ids=["ICC", "zTXt", "iTXt", "plain iTXt"],
)
def test_a_png_with_megabytes_of_metadata_gives_the_same_pixels(options):
    assert decode(saved(PICTURE, **options)).tobytes() == PICTURE.tobytes()


@pytest.mark.parametrize("padding", [0, 2_000_000])
def test_the_orientation_in_xmp_holds_however_long_it_is(padding):
    options = with_metadata("iTXt", '<x tiff:Orientation="6"/>' + " " * padding)
    data = saved(PICTURE.transpose(Turn.ROTATE_90), **options)
    assert decode(data).tobytes() == PICTURE.tobytes()


def test_the_largest_phone_photo_as_a_jpeg_is_decoded_at_half_size():
    data = saved(Image.new("L", (16320, 12240)), "JPEG")
    assert read_header(data).size == decode(data).size == (8160, 6120)


TURNED = Image.Exif()
TURNED[0x0112] = 6


@pytest.mark.parametrize(
    ("mode", "kind", "options", "bytes_a_pixel"),
    [
        ("RGB", "JPEG", {"subsampling": 0}, 4),
        ("RGB", "JPEG", {"exif": TURNED}, 8),
        ("RGB", "JPEG", {"progressive": True}, 7),
        ("RGB", "PNG", {}, 4),
        ("RGB", "PNG", {"exif": TURNED}, 8),
        ("1", "PNG", {}, 5),
        ("P", "PNG", {"transparency": 0}, 8),
    ],
)
def test_an_image_is_charged_only_for_the_steps_that_it_needs(mode, kind, options, bytes_a_pixel):
    header = read_header(saved(PICTURE.convert(mode), kind, **options))
    assert header.decoding_bytes == bytes_a_pixel * 96 * 64
