"""`embed`."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import click

from aotpack.cli.options import engine_options, file_options, open_package
from aotpack.cli.prompt_files import NOT_TEXT
from aotpack.runtime import RequestError
from aotpack.runtime.targets import Array

_LINES_AT_ONCE = 1024
_FILES_AT_ONCE = 4  # whose pixels are in memory


@click.command()
@click.argument("file")
@click.argument("texts", nargs=-1)
@file_options
@click.option("--pages", help="Of each PDF or TIFF, such as 1-3,5.")
@click.option("--instruction", help="The system message of a model that has a chat template.")
@click.option(
    "--truncate-prompt-tokens",
    type=click.IntRange(min=-1),
    help="Cut a longer text to this many tokens, or with -1 to the model's limit.",
)
@click.option(
    "--prompt-name",
    help="Put this one of the model's prompts before each text, in place of its default. "
    "'' puts none.",
)
@click.option(
    "--dimensions",
    type=click.IntRange(min=1),
    help="Cut each embedding to this many numbers. It is for Matryoshka models.",
)
@engine_options
def embed(
    file: str,
    texts: tuple[str, ...],
    images: tuple[str, ...],
    videos: tuple[str, ...],
    pages: str | None,
    instruction: str | None,
    truncate_prompt_tokens: int | None,
    prompt_name: str | None,
    dimensions: int | None,
    **options: Any,
) -> None:
    """Print the embedding of each text, then of each image and video, as one JSON list a line.

    With none of those, each line of standard input, in UTF-8, is a text.
    """
    if pages and not images:
        raise click.UsageError("--pages is for --image")
    files = [*(("image", path) for path in images), *(("video", path) for path in videos)]
    remaining, unit = (iter(texts), "text") if texts or files else (_input_lines(), "line")
    with open_package(file, options, "embed") as llm:
        run = partial(
            llm.embed,
            truncate_prompt_tokens=truncate_prompt_tokens,
            prompt_name=prompt_name,
            instruction=instruction,
            dimensions=dimensions,
            mm_processor_kwargs={"pages": pages} if pages else None,
        )
        done = 0
        while some := list(islice(remaining, _LINES_AT_ONCE)):
            _print(run, some, [f"{unit} {done + index + 1}" for index in range(len(some))])
            done += len(some)
        for start in range(0, len(files), _FILES_AT_ONCE):
            batch = files[start : start + _FILES_AT_ONCE]
            contents = [{"content": [{"type": kind, kind: Path(path)}]} for kind, path in batch]
            _print(run, contents, [path for _, path in batch])


def _print(run: Callable[[Any], Array], inputs: Sequence[Any], names: Sequence[str]) -> None:
    try:
        vectors = run(inputs)
    except RequestError as error:
        raise _reworded(error, names) from None
    click.echo("\n".join(map(json.dumps, vectors.tolist())))


def _reworded(error: RequestError, names: Sequence[str]) -> click.ClickException:
    """Python counts one call's inputs from 0, and a person counts all of the lines from 1."""
    message = str(error).replace("truncate_prompt_tokens", "--truncate-prompt-tokens")
    if error.field == "dimensions":
        message = f"--{message}"
    if error.index is not None:
        message = message.replace(f"input {error.index}", names[error.index], 1)
    return click.ClickException(message)


def _input_lines() -> Iterator[str]:
    """A byte-order mark would be embedded with the first line, so it is dropped."""
    stream: Any = sys.stdin
    stream.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    for number, line in enumerate(stream, 1):
        if NOT_TEXT.search(line):
            message = f"line {number} is not UTF-8 text; convert it first, as with `iconv -t UTF-8`"
            raise click.ClickException(message)
        yield line.removesuffix("\n")
