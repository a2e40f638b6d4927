"""What a request may ask of generation. Fields have vLLM's names and meanings."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from math import inf
from numbers import Integral, Real
from typing import Any, Self

from aotpack.runtime.errors import RequestError
from aotpack.runtime.params.structured_outputs import StructuredOutputsParams

# For a field that neither the request nor the model's generation config sets.
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_COUNT = "an integer of 0 or more"
_KEPT_TOKENS = "an integer of 1 or more, or -1"


def _ranged(default: float | None, low: float, high: float, words: str) -> Any:
    """Declares a number's range, for the check below and for the server's OpenAPI document."""
    return field(default=default, metadata={"range": (low, high, words)})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The five fields of `NEUTRAL` take the model's own defaults when left as None."""

    n: int = _ranged(1, 1, inf, "an integer of 1 or more")
    max_tokens: int | None = _ranged(None, 0, inf, _COUNT)  # None runs to the end of the context
    min_tokens: int = _ranged(0, 0, inf, _COUNT)
    temperature: float | None = _ranged(None, 0, 1e6, "a finite number of 0 or more")
    top_k: int | None = _ranged(None, -1, inf, "an integer of 1 or more, or 0 or -1 for no limit")
    top_p: float | None = _ranged(None, 0, 1, "a number from 0 to 1")
    min_p: float | None = _ranged(None, 0, 1, "a number from 0 to 1")
    repetition_penalty: float | None = _ranged(None, 1e-6, 1e6, "a finite number above 0")
    presence_penalty: float = _ranged(0.0, -2, 2, "a number from -2 to 2")
    frequency_penalty: float = _ranged(0.0, -2, 2, "a number from -2 to 2")
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = _ranged(None, -inf, inf, "an integer")
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = _ranged(None, 0, inf, _COUNT)  # alternatives, beside each token's own
    prompt_logprobs: int | None = _ranged(None, 0, inf, _COUNT)
    structured_outputs: StructuredOutputsParams | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()
    # It keeps the prompt's last tokens. With -1, those that leave room for the answer.
    truncate_prompt_tokens: int | None = _ranged(None, -1, inf, _KEPT_TOKENS)

    def __post_init__(self) -> None:
        for name, (low, high, words) in RANGES.items():
            value, declared = getattr(self, name), SamplingParams.__dataclass_fields__[name]
            if value is None and declared.default is None:
                continue
            kind = Integral if declared.type in (int, int | None) else Real
            if not is_within(value, kind, low, high):
                raise RequestError(f"{name} must be {words}, not {value!r}", name)
            # numpy's numbers overflow where Python's do not.
            object.__setattr__(self, name, int(value) if kind is Integral else float(value))
        for name in ("stop", "stop_token_ids", "allowed_token_ids", "bad_words"):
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
        if self.truncate_prompt_tokens == 0:
            name = "truncate_prompt_tokens"
            raise RequestError(f"{name} must be {_KEPT_TOKENS}, not 0", name)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            message = "structured_outputs must be a StructuredOutputsParams"
            raise RequestError(message, "structured_outputs")

        # Copies, so that a caller's later edit cannot reach a running request.
        for name in ("stop", "bad_words"):
            given = getattr(self, name)
            texts = (given,) if isinstance(given, str) else tuple(given or ())
            object.__setattr__(self, name, texts)
            if not all(isinstance(text, str) and text for text in texts):
                raise RequestError(f"{name} must hold strings that are not empty", name)
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids or ()))
        object.__setattr__(self, "logit_bias", dict(self.logit_bias or {}))
        if self.allowed_token_ids is not None:
            object.__setattr__(self, "allowed_token_ids", tuple(self.allowed_token_ids))
            if not self.allowed_token_ids:
                raise RequestError("allowed_token_ids must not be empty", "allowed_token_ids")
        if not all(map(str.strip, self.bad_words)):
            raise RequestError("bad_words must hold more than blanks", "bad_words")
        if not all(is_within(bias, Real, -100, 100) for bias in self.logit_bias.values()):
            raise RequestError("logit_bias values must be from -100 to 100", "logit_bias")

    def _with_defaults(self, defaults: Mapping[str, float]) -> Self:
        # Temperature 0 means plain greedy, so the model's default penalty does not apply.
        chosen: dict[str, Any] = NEUTRAL if self.temperature == 0 else NEUTRAL | dict(defaults)
        return replace(self, **{key: chosen[key] for key in NEUTRAL if getattr(self, key) is None})


RANGES = {each.name: each.metadata["range"] for each in fields(SamplingParams) if each.metadata}


def is_within(value: Any, kind: type, low: float, high: float) -> bool:
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    return is_number and bool(low <= value <= high)
