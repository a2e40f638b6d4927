"""Renders a model's own chat template in a sandbox, with transformers' filters and globals."""

import json
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from aotpack.runtime.errors import RequestError


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._special_tokens = special_tokens
        try:
            self._template = _compiled(source)
        except jinja2.TemplateSyntaxError as error:
            raise RequestError(f"the model's chat template is not valid: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        # These two are arguments of transformers' own, which no template reads.
        if variables.get("chat_template"):
            raise RequestError("chat_template is not supported", "chat_template_kwargs")
        if variables.get("continue_final_message"):
            return self._render_unfinished(messages, variables)
        return self._render(messages, variables)

    def shows(self, messages: Sequence[Mapping[str, Any]], text: str) -> bool:
        """Whether it takes these messages, and writes that text of theirs."""
        try:
            return text in self._render(messages, {})
        except RequestError:
            return False

    def _render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        try:
            return self._template.render(
                {**defaults, **self._special_tokens, **variables, "messages": messages}
            )
        except Exception as error:  # a template is a program, and odd messages can break any line
            raise RequestError(
                f"the model's chat template refused the messages: {error}", "messages"
            ) from None

    def _render_unfinished(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> str:
        """Ends where the last message's text does, so that the model goes on with it."""
        field = "continue_final_message"
        if variables[field] not in (True, "content"):
            raise RequestError(f"{field} must be true or false", field)
        if variables.get("add_generation_prompt"):
            raise RequestError(f"{field} and add_generation_prompt cannot both be true", field)
        # The blank shows whether the template trims the text.
        mark, (*earlier, last) = secrets.token_hex(8), messages
        marked = {**last, "content": _ending_with(last["content"] or "", f"{mark} ")}
        rendered = self._render([*earlier, marked], {**variables, "add_generation_prompt": False})
        text, found, rest = rendered.rpartition(mark)
        if not found:
            raise RequestError(f"{field} needs a last message whose text the prompt shows", field)
        return text if rest.startswith(" ") else text.rstrip()


def _ending_with(content: str | list[dict[str, str]], ending: str) -> Any:
    if isinstance(content, str):
        return content + ending
    last = max((index for index, part in enumerate(content) if "text" in part), default=None)
    return [
        part | {"text": part["text"] + ending} if index == last else part
        for index, part in enumerate(content)
    ]


def variables_of(source: str) -> frozenset[str]:
    """The names that a template reads. A broken one has none, and says why when it is used."""
    try:
        names = _environment().parse(source).find_all(jinja2.nodes.Name)
    except jinja2.TemplateSyntaxError:
        return frozenset()
    return frozenset(name.name for name in names if name.ctx == "load")


def syntax_error(source: str) -> str | None:
    try:
        _compiled(source)
    except jinja2.TemplateSyntaxError as error:
        return f"line {error.lineno}: {error.message}"
    except (RecursionError, SyntaxError):  # the second is Python's, on the compiled code
        return "it is nested too deeply"
    return None


@lru_cache(maxsize=4)
def _compiled(source: str) -> jinja2.Template:
    """A long template is slow to compile, and its traits are learned from the same one."""
    return _environment().from_string(source)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it does nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
