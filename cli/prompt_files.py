"""Reads what `generate` takes from files: a prompt on standard input, and a schema."""

import json
import re
import sys
from pathlib import Path
from typing import Any

import click

from aotpack.runtime.sizes import format_size

MAX_PROMPT_CHARACTERS = 16_000_000
MAX_SCHEMA_BYTES = 1 << 20
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a sign of UTF-16, or a byte that is not UTF-8


def read_prompt() -> str:
    stream: Any = sys.stdin
    if stream is None:
        raise click.ClickException("standard input is closed")
    stream.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    text: str = stream.read(MAX_PROMPT_CHARACTERS + 1)
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise click.ClickException(f"the prompt is over {MAX_PROMPT_CHARACTERS:,} characters")
    if NOT_TEXT.search(text):
        raise click.ClickException(
            "the prompt is not UTF-8 text; convert it first, as with `iconv -t UTF-8`"
        )
    if not text.strip():
        raise click.ClickException("there is no prompt on standard input")
    return text


def read_schema(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_SCHEMA_BYTES + 1)
    if len(data) > MAX_SCHEMA_BYTES:
        raise click.ClickException(f"the schema is over {format_size(MAX_SCHEMA_BYTES)}")
    try:
        schema = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise click.ClickException(f"the schema is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise click.ClickException("the schema must be a JSON object")
    return schema
