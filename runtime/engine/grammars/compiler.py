"""Compiles grammars for one model's vocabulary, off the engine's thread."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from aotpack.runtime.engine.grammars.constraint import Grammar
from aotpack.runtime.engine.grammars.sandbox import error_in_sandbox, on_deep_stack
from aotpack.runtime.engine.grammars.sandbox_worker import new_matcher
from aotpack.runtime.engine.grammars.sources import GrammarSpec, Source
from aotpack.runtime.errors import RequestError
from aotpack.runtime.package.manifest import ModelSpec

MAX_GRAMMAR_SIZE = 256 << 10  # characters
_CACHED_GRAMMARS = 32


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, model: ModelSpec, trusted: bool) -> None:
        """Unless it is `trusted`, a grammar is first compiled in the sandbox."""
        self._trusted, self._end_ids = trusted, tuple(model["end_token_ids"])
        size = max(model["vocab_size"], tokenizer.get_vocab_size())
        added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        self._outline = (size, added)
        try:
            self._vocabulary = LLTokenizer(tokenizer.to_str(), size, list(self._end_ids) or None)
        except ValueError as error:
            message = f"structured output cannot work with this model's tokenizer: {error}"
            raise RequestError(message, "structured_outputs") from None
        # Each grammar's matcher or error, least recently used first.
        self._cache: OrderedDict[tuple[Source, ...], LLMatcher | str] = OrderedDict()
        self._lock = threading.Lock()

    def is_quick(self, sources: Sequence[Source]) -> bool:
        """Whether `compile` would answer at once."""
        return _size(sources) > MAX_GRAMMAR_SIZE or tuple(sources) in self._cache

    def compile(self, spec: GrammarSpec) -> Grammar:
        """May take seconds."""
        sources, field = spec
        if (size := _size(sources)) > MAX_GRAMMAR_SIZE:
            message = f"{field} has {size} characters, and the limit is {MAX_GRAMMAR_SIZE}"
            raise RequestError(message, field)
        key = tuple(sources)
        result = self._cache.get(key) or self._compile(key)
        with self._lock:
            self._cache[key] = result
            self._cache.move_to_end(key)
            if len(self._cache) > _CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        if isinstance(result, str):
            raise RequestError(f"{field} cannot be used: {result}", field)
        return Grammar(result, field, self._end_ids)

    def _compile(self, sources: tuple[Source, ...]) -> LLMatcher | str:
        result: LLMatcher | str | None = None
        if not self._trusted:
            result = error_in_sandbox(sources, self._outline)
        if not result:
            result = on_deep_stack(partial(new_matcher, self._vocabulary, sources), _size(sources))
        return _summary(result) if isinstance(result, str) else result


def _size(sources: Sequence[Source]) -> int:
    return sum(len(source.text) + len(source.whitespace or "") for source in sources)


def _summary(error: str) -> str:
    """One line of llguidance's report, which quotes the grammar at length."""
    error = error.replace("<non-verbose/>", "").replace("NoExtensionBias", "no text can match it")
    text = " ".join(error.split())
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
