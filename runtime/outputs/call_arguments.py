"""Turns the text of a call's arguments into values, in each syntax that models write."""

import ast
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

NOT_A_VALUE = object()
# Some templates write these as Python does, so the models do too.
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_JSON_WORDS = {"true": True, "false": False, "null": None}
_NO_ARGUMENTS = ("", "null", "None", "none", "undefined", "()", "[]")
_JSON_STRING = r'"(?:\\.|[^"\\])*+"?'
_PYTHON_STRING = re.compile(rf"{_JSON_STRING}|'(?:\\.|[^'\\])*+'?", re.DOTALL)
_BARE_KEY = r'(?<=[{,])\s*+(?P<key>[^\s{}\[\],:"<][^{}\[\],:"<]*+):'

Call = tuple[str, dict[str, Any]]
Schemas = Mapping[str, Mapping[str, Any]]  # each function's parameters, by its name


def arguments_of(given: Any) -> dict[str, Any] | None:
    """From an object, its JSON, or any way of saying that there are none. Otherwise None."""
    if given is None or given == [] or (isinstance(given, str) and given.strip() in _NO_ARGUMENTS):
        return {}
    if isinstance(given, str):
        return arguments_of(json_value(given))
    return given if isinstance(given, dict) else None


def json_value(text: str) -> Any:
    from pydantic_core import from_json  # slow to import, and a chat with no tools needs none

    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return NOT_A_VALUE


def loose_json_value(text: str, quotes: Sequence[Sequence[str]], bare_keys: bool = True) -> Any:
    """`quotes` are pairs of marks, around strings that escape nothing."""
    strings = [rf"{re.escape(a)}(.*?)(?:{re.escape(b)}|\Z)" for a, b in quotes]
    pattern = "|".join([*strings, _JSON_STRING, *([_BARE_KEY, r"\bNone\b"] if bare_keys else [])])

    def as_json(found: re.Match[str]) -> str:
        if found.lastgroup:
            return f"{json.dumps(found['key'].strip())}:"
        if found.lastindex:
            return json.dumps(found[found.lastindex])
        return "null" if found[0] == "None" else found[0]

    return json_value(re.sub(pattern, as_json, text, flags=re.DOTALL))


def python_arguments(text: str) -> dict[str, Any] | None:
    """From `(key=value, ...)`. Nothing is evaluated."""
    # Some templates leave a string's line breaks as they are.
    text = _PYTHON_STRING.sub(lambda string: string[0].replace("\n", r"\n"), text)
    try:
        call = ast.parse(f"f{text}", mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not all(k.arg for k in call.keywords):
            return None
        return {str(keyword.arg): _constant(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def python_calls(text: str) -> list[Call] | None:
    """From `[name(key=value, ...), ...]`."""
    calls, depth, start, name = [], 0, 1, ""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    for found in re.finditer(rf"{_PYTHON_STRING.pattern}|[()]", text, re.DOTALL):
        if found[0] == "(" and not depth:
            name, start = text[start : found.start()].strip(", \t\r\n"), found.start()
        depth += (found[0] == "(") - (found[0] == ")")
        if found[0] == ")" and not depth:
            arguments = python_arguments(text[start : found.end()])
            if arguments is None or not re.fullmatch(r"[\w.-]+", name):
                return None
            calls.append((name, arguments))
            start = found.end()
    return None if text[start:-1].strip() else calls


def _constant(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(str(value)):
            return value.encode("utf-16", "surrogatepass").decode("utf-16")  # joins JSON's pairs
        case ast.Constant(int() | None as value):
            return value
        case ast.Constant(float(value)) if math.isfinite(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float()) as number):
            return -_constant(number)
        case ast.Name(word) if word in _JSON_WORDS:
            return _JSON_WORDS[word]
        case ast.List(items) | ast.Tuple(items):
            return [_constant(item) for item in items]
        case ast.Dict(keys, values):
            return {str(_constant(k)): _constant(v) for k, v in zip(keys, values, strict=True)}
    raise ValueError("not a constant")


def typed(text: str, types: list[Any]) -> Any:
    """Where nothing is quoted, only the schema can tell the string "7" from the number."""
    value = _PYTHON_WORDS.get(text.strip(), json_value(text))
    if value is None and "null" in types:
        return None
    if "string" in types:
        return text
    if value is NOT_A_VALUE and ("array" in types or "object" in types):
        return (python_arguments(f"(value={text})") or {}).get("value", text)
    return text if value is NOT_A_VALUE else value


def declared_types(schema: Mapping[str, Any], key: str) -> list[Any]:
    properties = schema.get("properties")
    return _types(properties.get(key) if isinstance(properties, dict) else None, schema)


def _types(schema: Any, root: Mapping[str, Any], depth: int = 3) -> list[Any]:
    if not isinstance(schema, dict) or not depth:
        return []
    declared = schema.get("type", [])
    types = list(declared) if isinstance(declared, list) else [declared]
    if any(isinstance(value, str) for value in [*_listed(schema, "enum"), schema.get("const")]):
        types.append("string")
    members = [*_listed(schema, "anyOf"), *_listed(schema, "oneOf")]
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        members.append(target)
    return types + [kind for member in members[:16] for kind in _types(member, root, depth - 1)]


def _listed(schema: Mapping[str, Any], key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []
