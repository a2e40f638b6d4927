"""`embed`."""

import json
import sys
from itertools import islice
from typing import Any

import click

from aotpack.cli.options import engine_options, open_package
from aotpack.runtime import RequestError

_LINES_AT_ONCE = 1024


@click.command()
@click.argument("file")
@click.argument("texts", nargs=-1)
@click.option(
    "--truncate-prompt-tokens",
    type=click.IntRange(min=-1),
    help="Cut a longer text to this many tokens, or with -1 to the model's limit.",
)
@engine_options
def embed(
    file: str, texts: tuple[str, ...], truncate_prompt_tokens: int | None, **options: Any
) -> None:
    """Print each text's embedding, as one JSON list a line.

    With no TEXTS, each line of standard input is one.
    """
    remaining = iter(texts) if texts else (line.rstrip("\r\n") for line in sys.stdin)
    with open_package(file, options, "embed") as llm:
        done = 0
        while some := list(islice(remaining, _LINES_AT_ONCE)):
            try:
                vectors = llm.embed(some, truncate_prompt_tokens=truncate_prompt_tokens)
            except RequestError as error:
                where = f"after the first {done} texts, " if done else ""
                raise click.ClickException(f"{where}{error}") from None
            click.echo("\n".join(map(json.dumps, vectors.tolist())))
            done += len(some)
