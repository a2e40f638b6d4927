"""Lists the files in a folder, or those that a pattern matches, less what systems leave there."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

# By name, and not all that is hidden or is of an unknown kind: that might be someone's picture.
_LITTER = {
    *(".ds_store", ".localized", "icon\r", "__macosx", ".spotlight-v100", ".fseventsd"),
    *("thumbs.db", "ehthumbs.db", "desktop.ini", ".directory", "@eadir", ".thumbnails"),
    *(".git", ".gitignore", ".gitkeep", ".gitattributes", ".ipynb_checkpoints"),
}
_SIDECARS = (".aae", ".xmp", ":zone.identifier")


def files_in(place: str) -> Iterator[Path]:
    """With those in folders below. What cannot be opened is listed too, to fail by its name."""
    place = os.path.expanduser(place)  # noqa: PTH111 - a shell leaves a quoted pattern as it is
    if os.path.lexists(place):
        yield from _walk(Path(place))
        return
    named = Path(place).parts
    # pathlib's glob takes no absolute pattern.
    for match in sorted(glob.iglob(place, recursive=True, include_hidden=True)):  # noqa: PTH207
        if not any(_is_litter(part) for part in Path(match).parts if part not in named):
            yield from _walk(Path(match))


def _walk(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    try:
        names = sorted(os.listdir(path))  # noqa: PTH208 - names take less memory than paths
    except OSError:
        yield path
        return
    if (real := path.resolve()) not in above:  # a link may lead back up
        for name in names:
            if not _is_litter(name):
                yield from _walk(path / name, (*above, real))


def _is_litter(name: str) -> bool:
    return name.lower() in _LITTER or name.startswith("._") or name.lower().endswith(_SIDECARS)
