"""What a chat template's source shows about how it has to be probed."""

from typing import NamedTuple

import jinja2
from jinja2.lexer import Token

THINKING = "enable_thinking"
_SWITCHES = {THINKING, "add_generation_prompt"}
_KEYWORDS = {"if", "elif", "else", "endif", "is", "not", "and", "or", "defined", "undefined"}
_KEYWORDS |= {"default", "true", "false", "none", "True", "False", "None"}


class Source(NamedTuple):
    phrases: list[str]  # that it may look for in a message, in the order of the source
    largest_number: int  # that it may compare a length with
    thinking_only_ends: bool  # `enable_thinking` picks a fixed ending, whatever the messages are


def read_source(template: str) -> Source:
    tokens = list(jinja2.Environment().lexer.tokenize(template))
    runs = zip(*(tokens[start:] for start in range(4)), strict=False)
    phrases = [run[2].value for run in runs if _is_phrase(*run)]
    numbers = [int(token.value) for token in tokens if token.type == "integer"]
    earlier_names = {each.value for each in tokens[: _ending_start(tokens)] if each.type == "name"}
    return Source(
        list(dict.fromkeys(phrases)), max(numbers, default=0), earlier_names.isdisjoint(_SWITCHES)
    )


def _is_phrase(owner: Token, before: Token, token: Token, after: Token) -> bool:
    """Any string but one that is plainly output, a key, a role or a part's type."""
    around = (before.type, after.type)
    is_output = around == ("variable_begin", "variable_end") or bool({"add", "tilde"} & {*around})
    is_key = around == ("lbracket", "rbracket") and owner.value not in ("in", "=", "(", ",")
    is_name = owner.value in ("raise_exception", "get", "role", "type")
    return token.type == "string" and bool(token.value) and not (is_output or is_key or is_name)


def _ending_start(tokens: list[Token]) -> int:
    """Where the last statements begin that lie in no other and read nothing but the switches."""
    start, depth = len(tokens), 0
    for index, token in reversed(list(enumerate(tokens))):
        if token.type == "name" and token.value not in _SWITCHES | _KEYWORDS:
            break
        if token.type == "block_begin":
            depth += {"endif": 1, "if": -1}.get(tokens[index + 1].value, 0)
        if token.type in ("block_begin", "variable_begin") and not depth:
            start = index
    return start
