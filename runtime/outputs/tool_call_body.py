"""Parses a complete tool call, in JSON or in Qwen's XML form."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json

from aotpack.runtime.outputs.tags import CALL, END_CALL, END_THINK

_FUNCTION = re.compile(r"<function=([^<>\n]+)>(.*)</function>", re.DOTALL)
# A value may hold the closing tag, unless what follows it could follow a parameter.
_PARAMETER = re.compile(
    r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL
)
# The templates write these as Python does, so the models do too.
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_NOT_JSON = object()
_BODY_STARTS = ("{", "<function=")
# A model may forget to close a call, and go on to the next or to its answer.
_BODY_ENDS = re.compile("|".join(map(re.escape, (END_CALL, CALL, END_THINK))))
_NEXT_FUNCTION = re.compile(rf"{CALL}\s*<function=")
_NO_ARGUMENTS = ("", "null", "None", "none", "undefined", "()", "[]")

Call = tuple[str, dict[str, Any]]
Schemas = Mapping[str, Mapping[str, Any]]  # each function's parameters, by its name


def leading_call(text: str, schemas: Schemas, final: bool) -> tuple[Call | None, int] | None:
    """For the text after an opening tag: the call there and its length, if it is a whole one.

    A model may also just mention the tag. While that is undecided, it returns None.
    """
    start = text.lstrip()
    if not any(start.startswith(each) or each.startswith(start) for each in _BODY_STARTS):
        return None, 0
    for end in _BODY_ENDS.finditer(text):
        body = text[: end.start()]
        if call := _whole_call(body, schemas):
            return call, end.end() if end[0] == END_CALL else end.start()
        if not _may_end_in_a_value(body.strip(), text[end.start() :]):
            return None, 0
    if not final:
        return None
    call = _whole_call(text, schemas)
    return call, len(text) if call else 0


def arguments_of(given: Any) -> dict[str, Any] | None:
    """From an object, its JSON, or any way of saying that there are none. Otherwise None."""
    if given is None or given == [] or (isinstance(given, str) and given.strip() in _NO_ARGUMENTS):
        return {}
    if isinstance(given, str):
        return arguments_of(_parsed(given))
    return given if isinstance(given, dict) else None


def _whole_call(body: str, schemas: Schemas) -> Call | None:
    if function := _FUNCTION.fullmatch(body.strip()):
        arguments = _parameters(function[2].strip(), schemas.get(function[1], {}))
        return None if arguments is None else (function[1], arguments)
    call = _parsed(body)
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = arguments_of(call.get("arguments", call.get("parameters")) or None)
    return None if arguments is None else (call["name"], arguments)


def _may_end_in_a_value(body: str, rest: str) -> bool:
    """A tag there is only text."""
    if body.startswith("{"):
        return re.sub(r"\\.", "", body).count('"') % 2 == 1
    if _NEXT_FUNCTION.match(rest):  # this form quotes nothing, so the model gave this call up
        return False
    return "<parameter=" in body and not body.endswith("</function>")


def _parameters(text: str, schema: Mapping[str, Any]) -> dict[str, Any] | None:
    properties = schema.get("properties")
    arguments, place = {}, 0
    while place < len(text):
        if not (parameter := _PARAMETER.match(text, place)):
            return None
        name, value = parameter.groups()
        declared = properties.get(name) if isinstance(properties, dict) else None
        arguments[name], place = _typed(value, _types(declared, schema)), parameter.end()
    return arguments


def _typed(text: str, types: list[Any]) -> Any:
    """This form quotes nothing, so only the schema can tell the string "7" from the number."""
    value = _PYTHON_WORDS.get(text.strip(), _parsed(text))
    if value is None and "null" in types:
        return None
    return text if "string" in types or value is _NOT_JSON else value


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


def _parsed(text: str) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return _NOT_JSON
