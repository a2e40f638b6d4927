"""The settings that transformers' `generate` takes from a checkpoint."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.source.json_files import read_json
from aotpack.runtime.errors import RequestError
from aotpack.runtime.params.sampling import NEUTRAL, SamplingParams

_OWN_FILE = "generation_config.json"

# Takes a setting's value and all the settings, and tells whether it changes the answer.
_Test = Callable[[Any, Mapping[str, Any]], object]


def _is_given(value: Any, _: Mapping[str, Any]) -> bool:
    return value not in ([], {}, "")


def _cuts_samples(value: Any, settings: Mapping[str, Any]) -> object:
    return settings.get("do_sample") and 0 < value < 1


def _contrasts(value: Any, settings: Mapping[str, Any]) -> object:
    return value > 0 and not settings.get("do_sample") and settings.get("top_k") not in (0, 1)


def _mixes_in_drafts(_: Any, settings: Mapping[str, Any]) -> object:
    return settings.get("use_mtp") or "assistant_early_exit" in settings


# What a package has no place for. The rest is applied, or only limits the length or tunes speed.
UNSUPPORTED: dict[str, _Test] = {
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), _is_given),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "sequence_bias"), _is_given),
    **dict.fromkeys(("constraints", "force_words_ids", "dola_layers"), _is_given),
    **dict.fromkeys(("typical_p", "epsilon_cutoff", "eta_cutoff"), _cuts_samples),
    "exponential_decay_length_penalty": _is_given,
    "watermarking_config": lambda *_: True,
    "top_h": lambda _, settings: settings.get("do_sample"),
    "penalty_alpha": _contrasts,
    "assistant_ensemble_weight": _mixes_in_drafts,
    "num_beams": lambda value, _: value > 1,
    "min_length": lambda value, _: value > 1,  # the prompt counts
    "min_new_tokens": lambda value, _: value > 0,
    "no_repeat_ngram_size": lambda value, _: value > 0,
    "encoder_no_repeat_ngram_size": lambda value, _: value > 0,
    "encoder_repetition_penalty": lambda value, _: value != 1,
    "guidance_scale": lambda value, _: value != 1,
    "token_healing": lambda value, _: value,
}
_REQUEST_FIELDS = {
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "sequence_bias"), "logit_bias"),
    **dict.fromkeys(("min_length", "min_new_tokens"), "min_tokens"),
    "stop_strings": "stop",
}


class GenerationSettings:
    def __init__(self, folder: Path) -> None:
        """As in transformers, config.json has the settings when their own file is missing."""
        self._file = _OWN_FILE if (folder / _OWN_FILE).is_file() else "config.json"
        settings = read_json(folder / self._file)
        layers = (settings.get("text_config") or {}, settings)
        self._settings = {k: v for layer in layers for k, v in layer.items() if v is not None}
        if refused := list(filter(self._changes_the_answer, UNSUPPORTED)):
            raise self._refusal(refused)

    def end_token_ids(self, text_config: Any, tokenizer: Any) -> list[int]:
        given = self._settings.get("eos_token_id", getattr(text_config, "eos_token_id", None))
        ends = given if isinstance(given, list) else [given]
        if not all(isinstance(end, int | None) for end in ends):
            raise BuildError(f"eos_token_id must be a token id or a list of them, not {ends}")
        ends = [*ends, tokenizer.eos_token_id, *self._stop_token_ids(tokenizer)]
        size = text_config.vocab_size
        return sorted({end for end in ends if end is not None and 0 <= end < size})

    def sampling_defaults(self) -> dict[str, float]:
        defaults = {key: self._settings[key] for key in NEUTRAL if key in self._settings}
        if self._settings.get("do_sample") is False:
            defaults["temperature"] = 0.0
        try:
            SamplingParams(**defaults)
        except RequestError as error:
            raise BuildError(f"{self._file}: {error}") from None
        return defaults

    def _stop_token_ids(self, tokenizer: Any) -> list[int]:
        """A stop string that is one special token is one more end token."""
        given = self._settings.get("stop_strings", [])
        stops = given if isinstance(given, list) else [given]
        added = tokenizer.added_tokens_decoder.items()
        special = {token.content: token_id for token_id, token in added if token.special}
        if not all(isinstance(stop, str) and stop in special for stop in stops):
            raise self._refusal(["stop_strings"])
        return [special[stop] for stop in stops]

    def _changes_the_answer(self, name: str) -> object:
        try:
            return name in self._settings and UNSUPPORTED[name](
                self._settings[name], self._settings
            )
        except TypeError:
            value = self._settings[name]
            raise BuildError(f"{self._file}: {name} must be a number, not {value!r}") from None

    def _refusal(self, names: list[str]) -> UnsupportedModelError:
        listed = " and ".join(f"{name} to {json.dumps(self._settings[name]):.60}" for name in names)
        fields = sorted({_REQUEST_FIELDS[name] for name in names if name in _REQUEST_FIELDS})
        instead = f" A request can give {' and '.join(fields)}." if fields else ""
        return UnsupportedModelError(
            f"{self._file} sets {listed}, which transformers applies and a package cannot. To do "
            f"without, remove that from the file in a local copy.{instead}"
        )
