"""A response template's fields, checked and compiled."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import regex

from aotpack.runtime.outputs.response_template.contents import check_content

_TEMPLATE_KEYS = {"version", "defaults", "fields", "start_anchor", "start_anchor_pattern"}
_FIELD_KEYS = {"open", "open_pattern", "close", "close_pattern", "content", "content_args"}
_FIELD_KEYS |= {"repeats", "join", "optional", "transform", "transform_each"}


@dataclass(frozen=True)
class Delimiter:
    pattern: Any
    # Matches, in part, only where more text could begin a match or change one.
    unfinished: Any


@dataclass(frozen=True)
class Field:
    name: str
    opening: Delimiter | None  # None for the field that gets all other text
    closing: Delimiter | None
    spec: Mapping[str, Any]


class ResponseTemplate:
    def __init__(self, spec: Any) -> None:
        """Raises ValueError, with the cause."""
        _check_keys(spec, _TEMPLATE_KEYS, "it")
        if spec.get("version", 1) != 1:
            raise ValueError(f"it has version {spec['version']!r}, and only 1 is known")
        if not isinstance(fields := spec.get("fields"), dict) or not fields:
            raise ValueError("it has no fields")
        if not (anchor := _delimiter(spec, "start_anchor")):
            raise ValueError("it has no start_anchor")
        self.anchor = anchor
        self.fields = [_field(name, field) for name, field in fields.items()]
        if sum(field.opening is None for field in self.fields) > 1:
            raise ValueError("more than one field has no open or open_pattern")
        self.reads_calls = "tool_calls" in fields


def _field(name: str, spec: Any) -> Field:
    _check_keys(spec, _FIELD_KEYS, f"the field {name}")
    check_content(spec.get("content", "text"), spec.get("content_args", {}))
    if not isinstance(spec.get("join") or "", str):
        raise ValueError(f"the join of {name} is not a string")
    return Field(name, _delimiter(spec, "open"), _delimiter(spec, "close"), spec)


def _check_keys(spec: Any, known: set[str], what: str) -> None:
    if not isinstance(spec, dict):
        raise ValueError(f"{what} is not an object")
    if unknown := sorted(spec.keys() - known):
        raise ValueError(f"{what} has the unknown key {unknown[0]}")


def _delimiter(spec: Mapping[str, Any], key: str) -> Delimiter | None:
    if key in spec:
        texts = spec[key] if isinstance(spec[key], list) else [spec[key]]
        if f"{key}_pattern" in spec:
            raise ValueError(f"it has both {key} and {key}_pattern")
        if not texts or not all(isinstance(text, str) and text for text in texts):
            raise ValueError(f"{key} must be a text or a list of texts")
        pattern = "|".join(map(regex.escape, sorted(texts, key=len, reverse=True)))
        starts = sorted({text[:size] for text in texts for size in range(1, len(text))})
        return _compiled(pattern, "|".join(map(regex.escape, starts)) or "(?!)")
    if f"{key}_pattern" not in spec:
        return None
    try:
        return _compiled(spec[f"{key}_pattern"], spec[f"{key}_pattern"])
    except (regex.error, TypeError) as error:
        raise ValueError(f"{key}_pattern is not a regex: {error}") from None


def _compiled(pattern: str, up_to_the_end: str) -> Delimiter:
    """A partial search alone would prefer a whole match to an earlier part of one."""
    unfinished = rf"(?:{up_to_the_end})\Z."
    return Delimiter(regex.compile(pattern, regex.DOTALL), regex.compile(unfinished, regex.DOTALL))
