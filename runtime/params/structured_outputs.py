"""What a request may ask its output to look like. Fields have vLLM's names."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aotpack.runtime.errors import RequestError

FIELD = "structured_outputs"
_KINDS = ("json", "json_object", "regex", "choice", "grammar")


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Exactly one of the first five must be set."""

    json: Mapping[str, Any] | str | None = None  # a JSON schema
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    whitespace_pattern: str | None = None  # a regex for what may stand between JSON's tokens
    disable_any_whitespace: bool = False

    def __post_init__(self) -> None:
        if sum(getattr(self, kind) not in (None, False) for kind in _KINDS) != 1:
            raise RequestError(f"{FIELD} must set exactly one of {', '.join(_KINDS)}", FIELD)
        for name in ("regex", "grammar", "whitespace_pattern"):
            if not isinstance(getattr(self, name), str | None):
                raise RequestError(f"{FIELD}.{name} must be a string", f"{FIELD}.{name}")
        # Copies, so that a caller's later edit cannot reach a request.
        if self.choice is not None:
            choice = tuple(self.choice) if isinstance(self.choice, list | tuple) else ()
            if not choice or not all(isinstance(text, str) for text in choice):
                raise RequestError(f"{FIELD}.choice must list some strings", f"{FIELD}.choice")
            object.__setattr__(self, "choice", choice)
        if not isinstance(self.json, str | None):
            try:
                object.__setattr__(self, "json", json.dumps(self.json, ensure_ascii=False))
            except (TypeError, ValueError, RecursionError) as error:
                raise RequestError(f"{FIELD}.json is not JSON: {error}", f"{FIELD}.json") from None
