"""Draws a PDF's pages as a viewer shows them, with annotations and form fields."""

import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from PIL.Image import Image

from aotpack.runtime.inputs.images.errors import MediaError, needing_media

DOTS_PER_INCH = 144
_POINTS_PER_INCH = 72
# A larger page gets a lower resolution.
_MAX_PIXELS = 4096 * 4096
_MAX_SIDE = 16384

# PDFium may be in only one call at a time, even for different documents.
_pdfium_lock = threading.Lock()


class Embedded(NamedTuple):
    """A picture on a page. It is decoded whole, however small it is drawn."""

    pixels: int
    filters: list[str]


class Page(NamedTuple):
    size: tuple[int, int]  # as it will be drawn
    pictures: list[Embedded]


def count_pages(data: bytes) -> int:
    with _document(data) as document:
        return len(document)


def measure_page(data: bytes, index: int) -> Page:
    with _document(data) as document, closing(document[index]) as page:
        width, height = (math.ceil(side * _scale(page)) for side in page.get_size())
        objects = page.get_objects([_pdfium().raw.FPDF_PAGEOBJ_IMAGE])
        pictures = [Embedded(math.prod(each.get_px_size()), each.get_filters()) for each in objects]
        return Page((width, height), pictures)


def draw_page(data: bytes, index: int) -> Image:
    with (
        _document(data) as document,
        closing(document[index]) as page,
        closing(page.render(_scale(page))) as bitmap,
    ):
        image: Image = bitmap.to_pil()  # a copy, since the bitmap is BGR
        return image


def _scale(page: Any) -> float:
    width, height = page.get_size()
    return min(
        DOTS_PER_INCH / _POINTS_PER_INCH,
        math.sqrt(_MAX_PIXELS / (width * height)),
        _MAX_SIDE / float(max(width, height)),
    )


@contextmanager
def _document(data: bytes) -> Iterator[Any]:
    """All is closed under the lock, or the garbage collector would do it on any thread."""
    pdfium = _pdfium()
    with _pdfium_lock:
        try:
            document = pdfium.PdfDocument(data)
        except pdfium.PdfiumError as error:
            if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                raise MediaError("it is an encrypted PDF; save a copy with no password") from None
            raise
        with closing(document):
            document.init_forms()
            yield document


def _pdfium() -> Any:
    with needing_media("PDF"):
        import pypdfium2

    return pypdfium2
