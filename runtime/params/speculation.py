"""The settings of speculative decoding, under vLLM's names."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from aotpack.runtime.errors import OptionError

_LARGEST = 64


class SpeculativeConfig(NamedTuple):
    num_speculative_tokens: int = 7
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 8


def parse_speculative_config(config: Mapping[str, Any] | None) -> SpeculativeConfig | None:
    if config is None:
        return None
    if not isinstance(config, Mapping) or config.get("method") != "ngram":
        raise OptionError('--speculative-config must have "method": "ngram", the only method')
    given = {name: value for name, value in config.items() if name != "method"}
    for name, value in given.items():
        if name not in SpeculativeConfig._fields:
            known = ", ".join(SpeculativeConfig._fields)
            raise OptionError(f"--speculative-config has no {name}; it takes method, {known}")
        if type(value) is not int or not 1 <= value <= _LARGEST:
            raise OptionError(
                f"--speculative-config: {name} must be from 1 to {_LARGEST}, not {value!r}"
            )
    count, low, high = SpeculativeConfig(**given)
    # A default gives way to the bound that was given.
    low = given.get("prompt_lookup_min", min(low, high))
    high = given.get("prompt_lookup_max", max(low, high))
    if low > high:
        raise OptionError("--speculative-config: prompt_lookup_min is above prompt_lookup_max")
    return SpeculativeConfig(count, low, high)
