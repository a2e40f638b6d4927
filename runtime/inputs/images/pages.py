"""Chooses a document's pages, as a print dialog does: "1-3,5,9-"."""

import re
from collections.abc import Sequence

from aotpack.runtime.errors import OptionError
from aotpack.runtime.inputs.images.errors import MediaError

MAX_RANGES = 1000
_RANGE = re.compile(r"\s*([1-9][0-9]{0,8})\s*(-\s*([1-9][0-9]{0,8})?)?\s*")

PageRanges = Sequence[tuple[int, int | None]]  # first and last, from 1; None is the document's last


def parse_pages(given: object) -> PageRanges:
    """A number or a list of numbers is taken too."""
    parts = given if isinstance(given, list | tuple | range) else str(given).split(",", MAX_RANGES)
    wrong = OptionError(f'pages must be like "1-3,5", from 1, and have up to {MAX_RANGES} parts')
    if not 0 < len(parts) <= MAX_RANGES:
        raise wrong
    ranges = []
    for part in parts:
        if not (found := _RANGE.fullmatch(str(part))):
            raise wrong
        first = int(found[1])
        last = int(found[3]) if found[3] else None if found[2] else first
        if last and last < first:
            raise wrong
        ranges.append((first, last))
    return ranges


def chosen_pages(ranges: PageRanges | None, count: int) -> list[int]:
    """From 0, in order. Those past the end are left out, so one choice suits a whole folder."""
    spans = [range(first - 1, min(last or count, count)) for first, last in ranges or [(1, None)]]
    if pages := [page for page in range(count) if any(page in span for span in spans)]:
        return pages
    raise MediaError(f"its last page is {count}, and `pages` chooses none up to that")
