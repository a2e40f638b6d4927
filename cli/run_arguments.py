"""Reads the command line of `run` as `vllm serve` reads its own."""

import json
import os
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from aotpack.runtime.errors import PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.package.locations import remote_file
from aotpack.runtime.package.manifest import default_name

_KEYS = "--api-key"


class ServingCommand(click.Command):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(context) if isinstance(each, click.Option)]
        by_flag = {flag: each for each in options for flag in (*each.opts, *each.secondary_opts)}
        return super().parse_args(context, _Respelling(args, by_flag).for_click())


class _Respelling:
    """Of `--max_model_len`, `--model FILE`, `--api-key A B` and `--limit-mm-per-prompt.video 0`."""

    def __init__(self, words: list[str], options: Mapping[str, click.Option]) -> None:
        self._options = options
        self._flags: list[list[str]] = []
        self._files: list[str] = []
        self._objects: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        self._may_be_the_file: list[str] | None = None
        open_list, rest = None, iter(words)
        for word in rest:
            if word == "--":
                self._files += rest
            elif word.startswith("-") and word != "-":
                open_list = self._add_flag(word, rest)
            elif open_list and not _ends_list(word, open_list):
                self._flags.append([open_list, word])
                if open_list != _KEYS:  # an error about the file would show the key
                    self._may_be_the_file = self._flags[-1]
            else:
                open_list = None
                self._files.append(word)

    def for_click(self) -> list[str]:
        flags, files = self._flags, self._files
        if not files and (listed := self._may_be_the_file):
            flags, files = [each for each in flags if each is not listed], listed[1:]
        objects = ([flag, json.dumps(fields)] for flag, fields in self._objects.items())
        return [*(word for each in (*flags, *objects) for word in each), "--", *files]

    def _add_flag(self, word: str, rest: Iterator[str]) -> str | None:
        """Returns the flag if more values may follow."""
        name, has_value, value = word.partition("=")
        flag, _, key = name.partition(".")
        option = self._options.get(flag := flag.replace("_", "-"))
        if flag != "--model" and (not option or option.is_flag):
            self._flags.append([flag + word[len(flag) :]])
            return None
        if not has_value:
            if (following := next(rest, None)) is None:
                raise click.UsageError(f"Option {flag!r} requires an argument.")
            value = following
        if not option:
            self._files.append(value)
        elif key:
            self._objects[flag][key] = int(value) if value.isdecimal() else value
        else:
            self._flags.append([flag, value])
        return flag if option and option.multiple else None


def _ends_list(word: str, flag: str) -> bool:
    """A package that passed for a key would open the server to anyone who can guess its name."""
    if ".pkg" in word or os.path.isfile(word):  # noqa: PTH113 - this one never raises
        return True
    if flag != _KEYS:
        return False
    return "://" in word or bool((name := _model_name(word)) and _built_of(name))


def package_for(given: str) -> str:
    """A package's own path or URL. For a model's name, that of what `build` has made of it."""
    if not (name := _model_name(given)):
        return given
    if len(built := _built_of(name)) > 1:
        raise PackageError(f"{given} has several packages. Name one: {', '.join(built)}")
    if not built:
        command = shlex.join(["aotpack", "build", given])
        raise PackageError(
            f"cannot read {given} as a package. If it is a model, first run:\n  {command}"
        )
    return built[0]


def _model_name(given: str) -> str | None:
    """As a package records it, if this is a checkpoint's folder or could be an id on the hub."""
    if any(os.path.isfile(Path(given, x)) for x in ("config.json", "adapter_config.json")):  # noqa: PTH113
        return Path(given).resolve().name
    is_missing = not os.path.exists(given)  # noqa: PTH110
    is_id = is_missing and "/" in given and not given.endswith(".pkg") and not remote_file(given)
    return given if is_id else None


def _built_of(name: str) -> list[str]:
    built = []
    for path in sorted(Path("artifacts").glob("*.pkg")):
        with suppress(PackageError):
            if default_name(Package.open(path).manifest) == name:
                built.append(str(path))
    return built
