"""Reads the command line of `run` as `vllm serve` reads its own."""

import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import click

from aotpack.runtime.errors import PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.package.locations import remote_file


class ServingCommand(click.Command):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(context) if isinstance(each, click.Option)]
        by_flag = {flag: each for each in options for flag in (*each.opts, *each.secondary_opts)}
        return super().parse_args(context, _as_click_reads(args, by_flag))


def _as_click_reads(words: list[str], options: Mapping[str, click.Option]) -> list[str]:
    """Respells `--max_model_len`, `--model FILE` and `--api-key A B`.

    A list ends at a flag or a .pkg. If that leaves no file, the last such word is the file.
    """
    flags, files = list[str](), list[str]()
    last_listed = None  # its place among the flags
    open_list, rest = None, iter(words)
    for word in rest:
        if word == "--":
            files += rest
        elif word.startswith("-") and word != "-":
            flag, has_value, value = word.partition("=")
            flag = flag.replace("_", "-")
            option = options.get(flag)
            open_list = flag if option and option.multiple else None
            takes_value = flag == "--model" or (option and not option.is_flag)
            if takes_value and not has_value:
                if (following := next(rest, None)) is None:
                    return [flag]  # for click to refuse
                has_value, value = "=", following
            if flag == "--model":
                files.append(value)
            else:
                flags += [flag, value] if takes_value else [flag + has_value + value]
        elif open_list and not word.endswith(".pkg"):
            last_listed = len(flags)
            flags += [open_list, word]
        else:
            open_list = None
            files.append(word)
    if last_listed is not None and not files:
        files = [flags[last_listed + 1]]
        del flags[last_listed : last_listed + 2]
    return [*flags, "--", *files]


def package_for(given: str) -> str:
    """A package's own path or URL. For a model's name, that of what `build` has made of it."""
    is_missing = not os.path.exists(given)  # noqa: PTH110 - this one never raises
    is_name = is_missing and "/" in given and not given.endswith(".pkg") and not remote_file(given)
    if not (is_name or os.path.isfile(Path(given, "config.json"))):  # noqa: PTH113
        return given
    from aotpack.runtime.server.service import default_name  # the server is slow to import

    built = []
    for path in sorted(Path("artifacts").glob("*.pkg")):
        with suppress(PackageError):
            if default_name(Package.open(path)) == given.rstrip("/"):
                built.append(str(path))
    if len(built) > 1:
        raise PackageError(f"{given} has several packages. Name one: {', '.join(built)}")
    if not built:
        command = shlex.join(["aotpack", "build", given])
        raise PackageError(
            f"cannot read {given} as a package. If it is a model, first run:\n  {command}"
        )
    return built[0]
