"""An error in an image or a video, raised where the request's field is not known."""

from collections.abc import Iterator
from contextlib import contextmanager

from aotpack.runtime.targets import how_to_install


class MediaError(Exception):
    """Its message follows the file's name, as in "logo.svg: SVG is not supported"."""


@contextmanager
def needing_media(kind: str) -> Iterator[None]:
    """Goes around the import of a library that reads `kind`, such as "HEIC"."""
    try:
        yield
    except ImportError as error:
        advice = how_to_install("aotpack[media]")
        raise MediaError(f"reading {kind} needs the media extra ({error}); {advice}") from None
