"""Compiles grammars for one model's vocabulary, while the engine runs on."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from aotpack.runtime.engine.grammars.sandbox import on_deep_stack, problem_in_subprocess
from aotpack.runtime.engine.grammars.sandbox_worker import translate
from aotpack.runtime.engine.grammars.sources import Source
from aotpack.runtime.errors import RequestError

MAX_GRAMMAR_SIZE = 256 << 10  # characters
_KEPT_GRAMMARS = 32


class GrammarCompiler:
    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, end_ids: Sequence[int], trusted: bool
    ) -> None:
        """Unless it is `trusted`, a grammar is first tried in a subprocess, under limits."""
        self._trusted = trusted
        size = max(vocab_size, tokenizer.get_vocab_size())
        added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        self._outline = (size, added)
        try:
            self._vocabulary = LLTokenizer(tokenizer.to_str(), size, list(end_ids) or None)
        except ValueError as error:
            message = f"structured output cannot work with this model's tokenizer: {error}"
            raise RequestError(message, "structured_outputs") from None
        # Each grammar's matcher or error, least recently used first.
        self._kept: OrderedDict[tuple[Source, ...], LLMatcher | str] = OrderedDict()
        self._keeping = threading.Lock()

    def is_quick(self, sources: Sequence[Source]) -> bool:
        """Whether `compile` would answer at once."""
        return _size(sources) > MAX_GRAMMAR_SIZE or tuple(sources) in self._kept

    def compile(self, sources: Sequence[Source], field: str) -> LLMatcher:
        """A matcher at the grammar's start. It is shared, so use a copy."""
        if (size := _size(sources)) > MAX_GRAMMAR_SIZE:
            message = f"{field} has {size} characters, and the limit is {MAX_GRAMMAR_SIZE}"
            raise RequestError(message, field)
        key = tuple(sources)
        result = self._kept.get(key) or self._compile(key)
        with self._keeping:
            self._kept[key] = result
            self._kept.move_to_end(key)
            if len(self._kept) > _KEPT_GRAMMARS:
                self._kept.popitem(last=False)
        if isinstance(result, str):
            raise RequestError(f"{field} cannot be used: {result}", field)
        return result

    def _compile(self, sources: tuple[Source, ...]) -> LLMatcher | str:
        if not self._trusted and (problem := problem_in_subprocess(sources, self._outline)):
            return _summary(problem)
        return on_deep_stack(partial(self._matcher, sources), _size(sources))

    def _matcher(self, sources: tuple[Source, ...]) -> LLMatcher | str:
        limits = LLParserLimits(verbose_errors=False)
        try:
            matcher = LLMatcher(self._vocabulary, translate(sources), log_level=0, limits=limits)
        except Exception as error:  # each translator fails in ways of its own
            return _summary(str(error) or type(error).__name__)
        matcher.compute_bitmask()  # the first mask is often the slowest
        return _summary(matcher.get_error()) if matcher.is_error() else matcher


def _size(sources: Sequence[Source]) -> int:
    return sum(len(source.text) + len(source.whitespace or "") for source in sources)


def _summary(error: str) -> str:
    """One line of llguidance's report, which quotes the grammar at length."""
    error = error.replace("<non-verbose/>", "").replace("NoExtensionBias", "no text can match it")
    text = " ".join(error.split())
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
