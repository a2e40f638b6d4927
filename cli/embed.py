"""`embed`."""

import json
import re
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

import click

from aotpack.cli.options import engine_options, open_package
from aotpack.runtime import RequestError

_LINES_AT_ONCE = 1024
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a sign of UTF-16, or a byte that is not UTF-8


@click.command()
@click.argument("file")
@click.argument("texts", nargs=-1)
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
    truncate_prompt_tokens: int | None,
    prompt_name: str | None,
    dimensions: int | None,
    **options: Any,
) -> None:
    """Print each text's embedding, as one JSON list a line.

    With no TEXTS, each line of standard input, in UTF-8, is one.
    """
    remaining = iter(texts) if texts else _input_lines()
    with open_package(file, options, "embed") as llm:
        done = 0
        while some := list(islice(remaining, _LINES_AT_ONCE)):
            try:
                vectors = llm.embed(
                    some,
                    truncate_prompt_tokens=truncate_prompt_tokens,
                    prompt_name=prompt_name,
                    dimensions=dimensions,
                )
            except RequestError as error:
                raise _reworded(error, "text" if texts else "line", done) from None
            click.echo("\n".join(map(json.dumps, vectors.tolist())))
            done += len(some)


def _reworded(error: RequestError, unit: str, done: int) -> click.ClickException:
    """Python counts one call's inputs from 0, and a person counts all of the lines from 1."""
    message = str(error).replace("truncate_prompt_tokens", "--truncate-prompt-tokens")
    if error.field == "dimensions":
        message = f"--{message}"
    if error.index is not None:
        message = message.replace(f"input {error.index}", f"{unit} {done + error.index + 1}", 1)
    return click.ClickException(message)


def _input_lines() -> Iterator[str]:
    """A byte-order mark would be embedded with the first line, so it is dropped."""
    stream: Any = sys.stdin
    stream.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    for number, line in enumerate(stream, 1):
        if _NOT_TEXT.search(line):
            message = f"line {number} is not UTF-8 text; convert it first, as with `iconv -t UTF-8`"
            raise click.ClickException(message)
        yield line.removesuffix("\n")
