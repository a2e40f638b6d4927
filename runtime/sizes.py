"""Sizes in bytes, as people write them."""

import re

from aotpack.runtime.errors import OptionError

_PREFIXES = "KMGT"


def parse_size(size: int | str, option: str) -> int:
    """A number of bytes, or one with a suffix such as 512M or 2GiB. A K is 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])I?)?B?", str(size).strip().upper())
    if not match:
        raise OptionError(f"{option} must be a number of bytes or a size such as 2G, not {size!r}")
    return int(float(match[1]) * 1024 ** (_PREFIXES.index(match[2]) + 1 if match[2] else 0))


def format_size(size: float) -> str:
    for power in range(len(_PREFIXES), 0, -1):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f} {_PREFIXES[power - 1]}iB"
    return f"{size:.0f} bytes"
