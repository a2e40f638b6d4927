"""Lifts Pillow's limit on pixels while we read an image, and then gives the app its own back.

The limit is one setting for the whole process, and by default is below a phone's largest photos.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

_lock = threading.Lock()
_needed: list[int] = []  # by each read that is under way
_app_limit: int | None = None


@contextmanager
def pillow_limit_at_least(pixels: int) -> Iterator[None]:
    global _app_limit
    with _lock:
        if not _needed:
            _app_limit = Image.MAX_IMAGE_PIXELS
        _needed.append(pixels)
        _set_limit()
    try:
        yield
    finally:
        with _lock:
            _needed.remove(pixels)
            _set_limit()


def _set_limit() -> None:
    if _app_limit is not None:  # None is no limit
        Image.MAX_IMAGE_PIXELS = max([_app_limit, *_needed])
