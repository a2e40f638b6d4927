"""Compiles a grammar in a sandbox process, where a crash or a hang does no harm.

This script reads a request on standard input, and prints llguidance's error or null. It imports
nothing of aotpack, so that it starts quickly.
"""

import json
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

CPU_SECONDS = 3
MEMORY_BYTES = 256 << 20
STACK_BYTES = 1 << 20  # less than the threads that will use the grammar have


class _Bytes:
    """A vocabulary that is quick to load, in which the model's token names and ids all exist."""

    eos_token_id = 256
    bos_token_id = None

    def __init__(self, size: int, special_tokens: list[str]) -> None:
        special = [b"\xff" + name.encode() for name in ("<end>", *special_tokens)]
        self.tokens = [bytes([byte]) for byte in range(256)] + special
        self.tokens += [b""] * (size - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def new_matcher(vocabulary: LLTokenizer, sources: Sequence[Any]) -> LLMatcher | str:
    """A matcher at the grammar's start, or the error."""
    limits = LLParserLimits(verbose_errors=False)
    try:
        grammar = json.dumps({"grammars": [_translated(*each) for each in sources]})
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first mask is often the slowest
    except Exception as error:  # each translator fails in ways of its own
        return str(error) or type(error).__name__
    return matcher.get_error() if matcher.is_error() else matcher


def _translated(name: str, kind: str, text: str, whitespace: str | None) -> dict[str, Any]:
    if kind == "json":
        schema = json.loads(text)
        if not isinstance(schema, dict):
            raise ValueError("a schema must be an object")
        layout: dict[str, Any] = {"whitespace_pattern": whitespace}
        if whitespace is None:
            layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        return {"name": name, "json_schema": schema | {"x-guidance": layout}}
    if kind == "regex":
        text = f"start: /{regex_to_lark(text, 'd')}/"  # \d is 0 to 9, not every script's digits
    return {"name": name, "lark_grammar": any_to_lark(text) if kind == "grammar" else text}


def _check(request: dict[str, Any]) -> None:
    vocabulary = LLTokenizer(TokenizerWrapper(_Bytes(*request["vocabulary"])), slices=[])
    result = new_matcher(vocabulary, request["sources"])
    json.dump(result if isinstance(result, str) else None, sys.stdout)


def _limit_resources() -> None:
    import resource

    for limit, value in (
        (resource.RLIMIT_CPU, CPU_SECONDS),
        (resource.RLIMIT_DATA, MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError, OSError):  # it is lower already
            resource.setrlimit(limit, (value, value))


def _main() -> None:
    with suppress(ImportError):  # not every system has them
        _limit_resources()
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=_check, args=[json.load(sys.stdin)])
    thread.start()
    thread.join()


if __name__ == "__main__":
    _main()
