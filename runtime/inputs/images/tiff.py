"""Finds a TIFF's pages, among which may lie thumbnails and masks."""

from collections.abc import Iterator
from io import BytesIO
from itertools import islice

from PIL.ExifTags import Base
from PIL.TiffImagePlugin import TiffImageFile

from aotpack.runtime.inputs.images.errors import MediaError

MAX_PAGES = 2000  # only a walk from the first finds a page, and Pillow's takes quadratic time
_THUMBNAIL_OR_MASK = 0b101


def count_pages(data: bytes) -> int:
    if count := sum(1 for _ in _pages(data)):
        return count
    raise MediaError("it is a TIFF with a thumbnail and no page, as a camera's raw file is")


def open_page(data: bytes, index: int) -> TiffImageFile:
    return next(islice(_pages(data), index, None))


def _pages(data: bytes) -> Iterator[TiffImageFile]:
    """One image, moved to each page in turn."""
    image = TiffImageFile(BytesIO(data))
    for frame in range(MAX_PAGES + 1):
        try:
            image.seek(frame)
        except EOFError:
            return
        if not image.tag_v2.get(Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK:
            yield image
    raise MediaError(f"it has more than the limit of {MAX_PAGES:,} pages for a TIFF")
