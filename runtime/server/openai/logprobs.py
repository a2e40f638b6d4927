"""Log-probabilities in OpenAI's forms and vLLM's. A token's row is made as it is encoded."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.outputs.results import CompletionOutput
from aotpack.runtime.outputs.token_bytes import TokenNames

_LOWEST = -9999.0  # JSON has no infinity


def chat_logprobs(names: TokenNames, output: CompletionOutput, as_ids: bool) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": names.name(token, as_ids),
            "logprob": max(logprob, _LOWEST),
            "bytes": list(names.bytes_of(token)),
        }

    def row(token: int, logprob: float, top: Mapping[int, float]) -> dict[str, Any]:
        return entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top.items()]}

    rows = zip(output.token_ids, output.logprobs, output.top_logprobs, strict=True)
    return {"content": [partial(row, *each) for each in rows]}


def prompt_logprobs(names: TokenNames, generation: Generation, alternatives: int) -> list[Any]:
    """vLLM's form: for each token but the first, it and the likeliest, by their ids."""

    def row(token: int, logprob: float, rank: int, top: Mapping[int, float]) -> dict[int, Any]:
        best = enumerate(islice(top.items(), alternatives), 1)
        ranked = {token: (logprob, rank)} | {id_: (value, place) for place, (id_, value) in best}
        return {
            id_: {
                "logprob": max(value, _LOWEST),
                "rank": place,
                "decoded_token": names.name(id_, False),
            }
            for id_, (value, place) in ranked.items()
        }

    columns = generation.prompt_logprobs, generation.prompt_ranks, generation.prompt_top_logprobs
    rows = zip(generation.prompt.token_ids[1:], *columns, strict=True)
    return [None, *(partial(row, *each) for each in rows)]


class CompletionLogprobs:
    """One choice's, since the offsets run on from chunk to chunk."""

    def __init__(self, names: TokenNames, as_ids: bool) -> None:
        self._names = names
        self._as_ids = as_ids
        self._characters = 0

    def of(
        self,
        tokens: Sequence[int],
        logprobs: Sequence[float | None],
        tops: Sequence[Mapping[int, float]],
    ) -> dict[str, Any]:
        """A prompt's first token has None, as nothing predicts it."""
        return {
            "tokens": [self._names.name(token, self._as_ids) for token in tokens],
            "token_logprobs": [None if each is None else max(each, _LOWEST) for each in logprobs],
            "top_logprobs": [
                None if logprob is None else partial(self._named, top, token, logprob)
                for token, logprob, top in zip(tokens, logprobs, tops, strict=True)
            ],
            "text_offset": [self._advance(token) for token in tokens],
        }

    def _named(self, top: Mapping[int, float], drawn: int, its_logprob: float) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in {**top, drawn: its_logprob}.items():
            # Where two tokens read alike, the likelier stays.
            named.setdefault(self._names.name(token, self._as_ids), max(logprob, _LOWEST))
        return named

    def _advance(self, token: int) -> int:
        offset = self._characters
        self._characters += sum(byte & 0xC0 != 0x80 for byte in self._names.bytes_of(token))
        return offset
