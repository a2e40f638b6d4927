"""Finds the symbols that a C file defines, so that a static library can give each a prefix."""

import re

_NOT_CODE = re.compile(
    r"""//.*|/\*(?s:.*?)\*/|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|^[ \t]*#(?:.*\\\n)*.*""", re.M
)
_BODY, _PARAMETERS = "@", "`"  # neither is C
_GROUPS = ((r"\{[^{}]*\}", _BODY), (r"\([^()]*\)", _PARAMETERS), (r"\[[^][]*\]", ""))
_NO_SYMBOL = re.compile(r"\b(?:static|INLINE|typedef|extern)\b")


def external_names(source: str) -> set[str]:
    """It expands no macro, and so misses a definition that one writes."""
    text = _NOT_CODE.sub(" ", source)
    for group, mark in _GROUPS:
        count = 1
        while count:
            text, count = re.subn(group, mark, text)
    text = re.sub(rf"\b(?:__attribute__|_Alignas|alignas)\s*{_PARAMETERS}|=[^,;]*", " ", text)
    text = re.sub(rf"\b(?:struct|union|enum)\b\s*\w*\s*{_BODY}?", "type ", text)
    text = re.sub(rf"(?m)^[A-Z_]+{_PARAMETERS}\s*$", ";", text)  # a macro that ends in no semicolon
    # A function's definition becomes that of a variable, and only prototypes keep parameters.
    text = re.sub(rf"{_PARAMETERS}\s*{_BODY}", ";", text)
    return {
        name
        for declaration in text.split(";")
        if _PARAMETERS not in declaration and not _NO_SYMBOL.search(declaration)
        for name in re.findall(r"[\s*,](\w+)\s*(?=,|$)", declaration.strip())
    }
