"""HEIC, AVIF, and the pages of a PDF or a TIFF."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from PIL import Image, TiffImagePlugin

from aotpack.runtime.inputs.images import tiff
from aotpack.runtime.inputs.images.decode import decode, page_count, read_header
from aotpack.runtime.inputs.images.errors import MediaError
from aotpack.runtime.inputs.images.formats import is_video
from support.documents import heic, paged, pdf_stream, written_pdf
from support.pictures import noise, saved

RED, GREEN, BLUE = (
    Image.new("RGB", size, colour)
    for size, colour in [((96, 64), "red"), ((64, 80), "lime"), ((70, 70), "blue")]
)


def assert_same(decoded, expected):
    assert (decoded.mode, decoded.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(decoded, float) - np.asarray(expected.convert("RGB"))).mean() < 4


def deep(image):
    mode = "I;16" if image.mode == "L" else f"{image.mode};16"
    return mode, image.size, (np.asarray(image).astype("<u2") * 257).tobytes()


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_heic_of_ten_bits_keeps_its_brightness(mode):
    picture = Image.new("RGB", (64, 64), (200, 100, 50)).convert(mode)
    assert_same(decode(heic(deep(picture))), picture)


@pytest.mark.parametrize(
    "write", [heic, lambda image: heic(deep(image)), lambda image: saved(image, "AVIF")]
)
def test_transparency_is_laid_on_white(write):
    data = write(Image.new("RGBA", (64, 64), (0, 0, 0, 51)))
    assert_same(decode(data), Image.new("L", (64, 64), 204))


def test_of_a_burst_the_primary_photo_is_used():
    burst, buffer = pillow_heif.from_pillow(RED), io.BytesIO()
    burst.add_from_pillow(GREEN)
    burst.save(buffer, primary_index=1)
    assert page_count(buffer.getvalue()) == 1
    assert_same(decode(buffer.getvalue()), GREEN)


def test_reading_a_heic_teaches_pillow_nothing():
    data = heic(RED)
    decode(data)
    assert "HEIF" not in Image.OPEN


def test_an_avif_under_the_general_brand_is_not_taken_for_a_heic():
    assert_same(decode(saved(RED, "AVIF").replace(b"ftypavif", b"ftypmif1")), RED)


@pytest.mark.parametrize("data", [heic(noise(64, 64)), saved(noise(64, 64), "AVIF")], ids=len)
def test_a_photo_that_was_cut_short_is_named(data):
    with pytest.raises(MediaError, match=r"unreadable (HEIC|AVIF)"):
        decode(data[: len(data) // 2])


@pytest.mark.parametrize(
    ("library", "data"), [("pi_heif", b"\0\0\0\x18ftypheic"), ("pypdfium2", b"%PDF-1.7")]
)
def test_without_the_extra_the_message_says_what_to_install(library, data, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(MediaError, match=r'^reading (HEIC|PDF) .*pip install "\.\[media\]"'):
        read_header(data)


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_each_page_is_an_image(kind):
    data = paged(kind, RED, GREEN, BLUE)
    assert page_count(data) == 3
    for page, expected in enumerate([RED, GREEN, BLUE]):
        assert read_header(data, page).size == expected.size
        assert_same(decode(data, page), expected)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "AVIF"])
def test_an_animation_has_one_page(kind):
    assert page_count(saved(RED, kind, save_all=True, append_images=[noise(96, 64)])) == 1


def test_a_tiffs_thumbnail_is_no_page_and_each_page_has_its_own_orientation():
    buffer = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(buffer) as writer:
        for image, tags in [(BLUE, {254: 1}), (RED, {}), (BLUE, {254: 1}), (GREEN, {274: 6})]:
            image.save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
    assert page_count(buffer.getvalue()) == 2
    assert_same(decode(buffer.getvalue(), 1), GREEN.rotate(90, expand=True))


def test_a_tiff_has_a_limit_on_its_pages(monkeypatch):
    monkeypatch.setattr(tiff, "MAX_PAGES", 2)
    assert page_count(paged("TIFF", RED, RED)) == 2
    with pytest.raises(MediaError, match="limit of 2 pages"):
        page_count(paged("TIFF", RED, RED, RED))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_tiff_that_was_cut_short_does_not_lose_pages_in_silence():
    data = paged("TIFF", RED, GREEN, BLUE)
    with pytest.raises(MediaError, match="unreadable TIFF"):
        page_count(data[: len(data) // 2])


@pytest.mark.parametrize(
    ("entries", "size"),
    [
        ({"box": (612, 792)}, (1224, 1584)),
        ({"page": "/Rotate 90"}, (100, 200)),
        ({"page": "/CropBox [0 0 30 20]"}, (60, 40)),
        ({"box": (14400, 14400)}, (4096, 4096)),
        ({"box": (100, 163840)}, (10, 16384)),
    ],
)
def test_a_page_is_drawn_on_white_at_144_dots_an_inch_unless_it_is_huge(entries, size):
    data = written_pdf(**entries)
    image = decode(data)
    assert read_header(data).size == image.size == size
    assert image.getextrema() == ((255, 255),) * 3


def test_what_was_typed_into_a_form_is_drawn():
    def ink(value):
        field = f"/FT /Tx /T (total) /V ({value}) /DA (/Helv 20 Tf 0 g) /Rect [5 5 95 45] /F 4"
        data = written_pdf(
            page="/Annots [4 0 R]",
            catalog="/AcroForm << /Fields [4 0 R] /NeedAppearances true >>",
            objects=[f"<< /Type /Annot /Subtype /Widget {field} >>"],
        )
        return (np.asarray(decode(data).convert("L")) < 128).sum()

    assert ink("") == 0 < ink("12.50")


def test_an_encrypted_pdf_is_named():
    keys = f"/Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}>"
    data = written_pdf(trailer="/Encrypt 4 0 R /ID [<00> <00>]", objects=[f"<< {keys} >>"])
    with pytest.raises(MediaError, match="encrypted PDF"):
        page_count(data)


def test_a_huge_picture_on_a_small_page_is_refused_before_it_is_decoded():
    picture = "/Subtype /Image /Width 20000 /Height 20000 /ColorSpace /DeviceRGB"
    data = written_pdf(
        page="/Contents 4 0 R /Resources << /XObject << /P 5 0 R >> >>",
        objects=[pdf_stream("/P Do"), pdf_stream("x", f"{picture} /BitsPerComponent 8")],
    )
    with pytest.raises(MediaError, match="page 1 has 400,000,000 pixels"):
        decode(data)


def test_a_pdf_may_have_leavings_before_it():
    assert_same(decode(b"\xef\xbb\xbf\r\n" + paged("PDF", RED)), RED)


def test_threads_draw_pages_at_once():
    data = paged("PDF", RED, GREEN, BLUE)
    with ThreadPoolExecutor(8) as pool:
        drawn = list(pool.map(lambda turn: decode(data, turn % 3), range(150)))
    assert drawn == [decode(data, page) for page in range(3)] * 50


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        *((b"\0\0\0\x18ftyp" + brand, True) for brand in (b"isom", b"mp42", b"qt  ")),
        *((b"\0\0\0\x18ftyp" + brand, False) for brand in (b"heic", b"mif1", b"avis", b"M4A ")),
        (b"\0\0\0\x08wide", True),
        (b"\x1a\x45\xdf\xa3", True),
        (b"The free text", False),
        (b"GIF89a", False),
        (b"", False),
    ],
)
def test_a_video_is_told_by_its_first_bytes(data, expected):
    assert is_video(data) is expected


MEASURE = """
import re, sys, pi_heif, pypdfium2
from aotpack.runtime.inputs.images.decode import decode, read_header
def memory(name): return 1024 * int(re.search(name + r":\\s*(\\d+)", open(STATUS).read())[1])
STATUS, data = "/proc/self/status", sys.stdin.buffer.read()
before = memory("VmRSS")
decode(data)
print(memory("VmHWM") - before, read_header(data).decoding_bytes)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    "write",
    [
        lambda image: heic(image.convert("RGB"), tile_size=512),
        lambda image: heic(image, chroma=444, exif=turned().tobytes()),
        lambda image: heic(deep(image), chroma=444, exif=turned().tobytes()),
        lambda image: saved(image, "AVIF", speed=10, subsampling="4:4:4", exif=turned()),
        lambda image: paged("PDF", image.convert("RGB"), resolution=30),
        lambda image: paged("PDF", image.convert("RGB"), progressive=True, subsampling=0),
        lambda image: paged("PDF", image),
    ],
    ids=["HEIC", "full HEIC", "deep HEIC", "AVIF", "huge page", "progressive scan", "JPEG 2000"],
)
def test_the_header_tells_the_memory_that_decoding_takes(write):
    image = noise(60, 40).resize((2400, 1600))
    image.putalpha(image.getchannel("R"))
    command = [sys.executable, "-c", MEASURE]
    used, told = map(int, subprocess.check_output(command, input=write(image)).split())
    assert told / 2.5 < used < told


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif
