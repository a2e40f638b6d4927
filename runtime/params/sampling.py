"""What a request may ask of generation. Fields have vLLM's names and meanings."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Self

from aotpack.runtime.errors import RequestError
from aotpack.runtime.params.structured_outputs import StructuredOutputsParams

# For a field that neither the request nor the model's generation config sets.
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}

# Field: its type, its lowest and highest values, and those in words.
RANGES: dict[str, tuple[type, float, float, str]] = {
    "n": (Integral, 1, math.inf, "an integer of 1 or more"),
    "max_tokens": (Integral, 0, math.inf, "an integer of 0 or more"),
    "min_tokens": (Integral, 0, math.inf, "an integer of 0 or more"),
    "temperature": (Real, 0, 1e6, "a finite number of 0 or more"),
    "top_k": (Integral, -1, math.inf, "an integer of 1 or more, or 0 or -1 for no limit"),
    "top_p": (Real, 0, 1, "a number from 0 to 1"),
    "min_p": (Real, 0, 1, "a number from 0 to 1"),
    "presence_penalty": (Real, -2, 2, "a number from -2 to 2"),
    "frequency_penalty": (Real, -2, 2, "a number from -2 to 2"),
    "repetition_penalty": (Real, 1e-6, 1e6, "a finite number above 0"),
    "seed": (Integral, -math.inf, math.inf, "an integer"),
    "logprobs": (Integral, 0, math.inf, "an integer of 0 or more"),
    "prompt_logprobs": (Integral, 0, math.inf, "an integer of 0 or more"),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The five fields of `NEUTRAL` take the model's own defaults when left as None."""

    n: int = 1
    max_tokens: int | None = None  # None runs to the end of the context
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives to report beside each token's own
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        for name, (kind, low, high, words) in RANGES.items():
            value = getattr(self, name)
            if value is None and self.__dataclass_fields__[name].default is None:
                continue
            if not _is_within(value, kind, low, high):
                raise RequestError(f"{name} must be {words}, not {value!r}", name)
            # numpy's numbers overflow where Python's do not.
            object.__setattr__(self, name, int(value) if kind is Integral else float(value))
        for name in ("stop", "stop_token_ids"):
            if not isinstance(getattr(self, name), Iterable | None):
                raise RequestError(f"{name} must be a collection", name)
        if not isinstance(self.logit_bias, Mapping | None):
            raise RequestError("logit_bias must map token ids to numbers", "logit_bias")
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            if (value := getattr(self, name)) not in (True, False):
                raise RequestError(f"{name} must be True or False, not {value!r}", name)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens must not exceed max_tokens", "min_tokens")
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise RequestError("max_tokens must be at least 1", "max_tokens")
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            message = "structured_outputs must be a StructuredOutputsParams"
            raise RequestError(message, "structured_outputs")

        # Copies, so that a caller's later edit cannot reach a running request.
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        object.__setattr__(self, "stop", stop)
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids or ()))
        object.__setattr__(self, "logit_bias", dict(self.logit_bias or {}))
        if not all(isinstance(text, str) and text for text in stop):
            raise RequestError("stop must hold strings that are not empty", "stop")
        if not all(_is_within(bias, Real, -100, 100) for bias in self.logit_bias.values()):
            raise RequestError("logit_bias values must be from -100 to 100", "logit_bias")

    def _with_defaults(self, defaults: Mapping[str, float]) -> Self:
        # Who asks for temperature 0 wants the model's likeliest token, with no penalty unasked.
        chosen: dict[str, Any] = NEUTRAL if self.temperature == 0 else NEUTRAL | dict(defaults)
        return replace(self, **{key: chosen[key] for key in NEUTRAL if getattr(self, key) is None})


def _is_within(value: Any, kind: type, low: float, high: float) -> bool:
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    return is_number and bool(low <= value <= high)
