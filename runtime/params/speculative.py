"""`--speculative-config`: which proposer makes the drafts, and its settings."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from aotpack.runtime.errors import OptionError
from aotpack.runtime.package.locations import Location

_MAX_COUNT = 64


class NgramConfig(NamedTuple):
    num_speculative_tokens: int = 7
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 8


class DraftModelConfig(NamedTuple):
    model: Location
    num_speculative_tokens: int = 7
    sha256: str | None = None
    signature: Location | None = None


SpeculativeConfig = NgramConfig | DraftModelConfig


def parse_speculative_config(config: Mapping[str, Any] | None) -> SpeculativeConfig | None:
    if config is None:
        return None
    method = config.get("method") if isinstance(config, Mapping) else None
    if method not in ("ngram", "draft_model"):
        raise OptionError('--speculative-config must have "method": "ngram" or "draft_model"')
    fields = NgramConfig._fields if method == "ngram" else DraftModelConfig._fields
    given = {name: value for name, value in config.items() if name != "method"}
    for name, value in given.items():
        if name not in fields:
            raise OptionError(
                f"--speculative-config has no {name} for {method}; it takes {', '.join(fields)}"
            )
        _check_value(name, value)
    if method == "ngram":
        return _ngram_config(given)
    if "model" not in given:
        raise OptionError('--speculative-config: draft_model needs "model", the draft package')
    return DraftModelConfig(**given)


def _check_value(name: str, value: Any) -> None:
    if name in NgramConfig._fields:
        if type(value) is not int or not 1 <= value <= _MAX_COUNT:
            raise OptionError(
                f"--speculative-config: {name} must be from 1 to {_MAX_COUNT}, not {value!r}"
            )
    elif not isinstance(value, str | os.PathLike) or not value:
        kind = "64 hexadecimal digits" if name == "sha256" else "a path or a URL"
        raise OptionError(f"--speculative-config: {name} must be {kind}, not {value!r}")


def _ngram_config(given: Mapping[str, int]) -> NgramConfig:
    count, low, high = NgramConfig(**given)
    # A default moves to fit the bound that was given.
    low = given.get("prompt_lookup_min", min(low, high))
    high = given.get("prompt_lookup_max", max(low, high))
    if low > high:
        raise OptionError("--speculative-config: prompt_lookup_min is above prompt_lookup_max")
    return NgramConfig(count, low, high)
