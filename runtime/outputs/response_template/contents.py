"""Turns the text of a response template's field into its value."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import regex

from aotpack.runtime.outputs.call_arguments import NOT_A_VALUE, loose_json_value, python_calls

Options = Mapping[str, Any]

_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")
_SECONDS_FOR_TAGS = 0.5


def value_of(text: str, field: Options, captures: Mapping[str, str]) -> Any:
    """Raises ValueError if the text does not fit the field."""
    try:
        value = _PARSERS[field.get("content", "text")](text, field.get("content_args", {}))
        if (shape := field.get("transform")) is None:
            return value
        if field.get("transform_each"):
            return [_filled(shape, {**captures, **item}) for item in value]
        return _filled(shape, {**captures, "content": value})
    except (LookupError, TypeError, AttributeError, TimeoutError) as error:
        raise ValueError(str(error)) from None


def check_content(kind: Any, options: Any) -> None:
    if not isinstance(kind, str) or kind not in _PARSERS:
        raise ValueError(f"the content {kind!r} is not one of {', '.join(_PARSERS)}")
    if not isinstance(options, dict):
        raise ValueError("content_args is not an object")
    if kind == "xml-inline":
        try:
            regex.compile(options["tag_pattern"]).groupindex["key"]
        except (KeyError, TypeError, regex.error):
            raise ValueError("xml-inline needs a tag_pattern with a group named key") from None


def _filled(shape: Any, scope: Mapping[str, Any]) -> Any:
    if isinstance(shape, dict):
        return {key: _filled(item, scope) for key, item in shape.items()}
    if isinstance(shape, list):
        return [_filled(item, scope) for item in shape]
    if not isinstance(shape, str) or not (path := _PLACEHOLDER.fullmatch(shape)):
        return shape
    value: Any = scope
    for key in path[1].split("."):
        value = value[key]
    return value


def _text(text: str, options: Options) -> str:
    return text.strip() if options.get("strip", True) else text


def _json(text: str, options: Options) -> Any:
    quotes, bare_keys = options.get("string_delims", ()), options.get("unquoted_keys", False)
    if (value := loose_json_value(text, quotes, bare_keys)) is not NOT_A_VALUE:
        return value
    if options.get("allow_non_json"):
        return _text(text, options)
    raise ValueError("it is not JSON")


def _inner(text: str, parser: Options | None) -> Any:
    return (
        text
        if parser is None
        else _PARSERS[parser.get("name", "text")](text, parser.get("args", {}))
    )


def _tags(text: str, options: Options) -> dict[str, Any]:
    choice, values = options.get("value_parser_by"), dict[str, list[Any]]()
    for tag in regex.finditer(
        options["tag_pattern"], text, regex.DOTALL, timeout=_SECONDS_FOR_TAGS
    ):
        groups, parser = tag.groupdict(), options.get("value_parser")
        if choice:
            parser = choice["parsers"].get(groups[choice["group"]], parser)
        values.setdefault(groups["key"], []).append(_inner(groups.get("value", ""), parser))
    merges = options.get("merge_duplicates")
    return {key: each if merges and len(each) > 1 else each[-1] for key, each in values.items()}


def _lines(text: str, options: Options) -> dict[str, Any]:
    lines = [_text(line, options) for line in text.split(options.get("line_sep", "\n"))]
    pairs = [line.partition(options.get("kv_sep", ":")) for line in lines]
    return {
        _text(key, options): _inner(_text(value, options), options.get("value_parser"))
        for key, separator, value in pairs
        if separator
    }


def _call_list(text: str, options: Options) -> list[dict[str, Any]]:
    if (calls := python_calls(text.strip())) is None:
        raise ValueError("it is not a list of calls")
    return [{"name": name, "arguments": arguments} for name, arguments in calls]


_PARSERS: dict[str, Callable[[str, Options], Any]] = {
    "text": _text,
    "int": lambda text, _: int(text),
    "float": lambda text, _: float(text),
    "bool": lambda text, options: _text(text, options).lower() in ("true", "1"),
    "json": _json,
    "xml-inline": _tags,
    "kv-lines": _lines,
    "python-call-list": _call_list,
}
