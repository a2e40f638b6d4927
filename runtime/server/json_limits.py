"""Parses a client's JSON, within limits on its depth and its number of values."""

import codecs
from typing import Any

import numpy as np
from pydantic_core import from_json

from aotpack.runtime.server.errors import HttpError

MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 1_000_000

_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[]{},"))
_DEPTH_CHANGE = bytes.maketrans(b"[{]},", b"\x01\x01\xff\xff\x00")


def parse_json(text: bytes, field: str | None = None) -> Any:
    check_json_size(text, field)
    try:
        text = text.removeprefix(codecs.BOM_UTF8)
        return from_json(text, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        message = f"{field or 'the request body'} is not valid JSON: {error}"
        raise HttpError(400, message, field) from None


def check_json_size(text: bytes, field: str | None) -> None:
    """Before parsing, which holds the GIL and so stops the engine."""
    what = field or "the request body"
    too_many = f"{what} holds more than {MAX_JSON_VALUES} JSON values"
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in text else text
    if unescaped.count(b'"') > 4 * MAX_JSON_VALUES:
        raise HttpError(413, too_many, field)
    structure = b"".join(unescaped.split(b'"')[::2]).translate(_DEPTH_CHANGE, _NOT_STRUCTURE)
    if len(structure) - structure.count(b"\xff") > MAX_JSON_VALUES:
        raise HttpError(413, too_many, field)
    changes = np.frombuffer(structure, np.int8)[: 2 * MAX_JSON_VALUES]
    if changes.cumsum().max(initial=0) > MAX_JSON_DEPTH:
        raise HttpError(400, f"{what} is nested more than {MAX_JSON_DEPTH} deep", field)
