"""Reads a checkpoint's JSON files."""

import json
from pathlib import Path
from typing import Any

from aotpack.builder.errors import BuildError


def read_json(file: Path, kind: type = dict) -> Any:
    """A file that is not there counts as empty."""
    try:
        content = json.loads(file.read_bytes()) if file.is_file() else kind()
    except ValueError as error:
        raise BuildError(f"{file.name} is not valid JSON: {error}") from None
    if not isinstance(content, kind):
        raise BuildError(f"{file.name} is not a JSON {'object' if kind is dict else 'array'}")
    return content
