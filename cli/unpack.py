"""`unpack`."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from aotpack.cli.options import take_package, trust_options
from aotpack.runtime import targets
from aotpack.runtime.errors import OptionError, PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.package.manifest import MANIFEST

# A part of a name that means the same on every system: no dots alone, drive or backslash.
_PLAIN_PART = re.compile(r"(?!\.+$)[^\\:\x00-\x1f\x7f]+")

Contents = dict[str, list[bytes | memoryview]]  # each file in parts, so that weights are not copied


@click.command()
@click.argument("file")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--platform",
    metavar="NAME",
    help="Whose code to write, if the package has several platforms.  [default: this host's]",
)
@click.option(
    "--sources",
    is_flag=True,
    help="Write C sources and a CMakeLists.txt for a static library, as Android and iOS need.",
)
@trust_options
def unpack(file: str, folder: Path, platform: str | None, sources: bool, **trust: Any) -> None:
    """Write a package's files into DIR, a new or empty folder.

    Among them is the C library that runs the model, if its target has one. This runs none of the
    package's code.
    """
    if sources and platform:
        raise click.UsageError("--sources serves every platform, so it takes no --platform")
    package = take_package(file, trust)
    _check_names(package, package.manifest["members"])
    package.check_members()
    contents = _sources(package) if sources else _contents(package, platform)
    _check_names(package, contents)
    # Last, so that a folder with a manifest is complete.
    contents[MANIFEST] = [json.dumps(package.manifest).encode()]
    try:
        if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise click.ClickException(f"cannot unpack into {folder}: it is not an empty folder")
        _write_all_or_none(folder, contents)
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f"cannot unpack into {folder}: {error}") from None
    click.echo(folder)


def _check_names(package: Package, names: Iterable[str]) -> None:
    for name in names:
        if name == MANIFEST or not all(map(_PLAIN_PART.fullmatch, name.split("/"))):
            raise PackageError(
                f"cannot unpack {package.name}: {name!r} is not a safe name for a member"
            )


def _contents(package: Package, platform: str | None) -> Contents:
    name = package.manifest["target"]
    if name in targets.target_names() and (unpacker := targets.find_target(name).unpacker):
        files = dict(targets.resolve(unpacker, name)(package, platform))
        return {path: [content] for path, content in files.items()}
    if platform:
        raise OptionError(f"--platform is not an option for a package of the {name} target")
    return {member: [package.view(member)] for member in package.manifest["members"]}


def _sources(package: Package) -> Contents:
    name = package.manifest["target"]
    if name in targets.target_names() and (unpacker := targets.find_target(name).source_unpacker):
        return dict(targets.resolve(unpacker, name)(package))
    raise OptionError(f"--sources is not an option for a package of the {name} target")


def _write_all_or_none(root: Path, contents: Contents) -> None:
    """Beneath `root` it enters only folders that it made, so it follows no link and replaces
    nothing. If it fails, it removes what it made and no more."""
    files: list[Path] = []
    folders: list[Path] = []

    def make(folder: Path) -> None:
        folder.mkdir()
        folders.append(folder)

    try:
        for folder in reversed([root, *root.parents]):
            if not folder.exists():
                make(folder)
        for name, parts in contents.items():
            for parent in reversed(Path(name).parents[:-1]):
                if root / parent not in folders:
                    make(root / parent)
            with (root / name).open("xb") as file:
                files.append(root / name)
                file.writelines(parts)
    except BaseException:
        for path in files:
            path.unlink(missing_ok=True)
        for folder in reversed(folders):
            with suppress(OSError):
                folder.rmdir()
        raise
