"""The marks that a model writes around its reasoning, its answer and its tool calls."""

import re
from dataclasses import dataclass
from typing import Literal

ReasoningState = Literal["possible", "open", "over"]

TAG = re.compile(r'<[^<>\n"=]+>|\[/?[A-Z_]+\]')
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # of a message, the usual one first
CALL_ID = "\0"  # stands for a call's id in `CallForm.after_name`


@dataclass(frozen=True)
class Pairs:
    """Each argument has marks of its own, and a string has no quotes."""

    before_key: str
    before_string: str
    before_other: str  # it differs only where the marks tell a value's type
    after_value: str
    wrapping: tuple[str, str] = ("", "")  # around a string that holds markup, as XML's CDATA is


@dataclass(frozen=True)
class CallForm:
    """A message's calls are `opening`, a call, any more after `between`, and `closing`.

    With the syntax "object", a call is a JSON object that holds its name and its arguments.
    Otherwise it is the name, `after_name`, and the arguments in that syntax.
    """

    opening: str
    between: str | None  # None if a message holds one call at most
    closing: str
    syntax: Literal["object", "json", "quoted", "python", "pairs"] = "object"
    name_key: str = "name"
    arguments_key: str = "arguments"
    after_name: str = ""
    quote: str = '"'  # "quoted" is JSON with bare keys, and this around strings that escape nothing
    pairs: Pairs | None = None

    @property
    def trigger(self) -> str:
        """The text that may begin a call."""
        opening = self.opening.strip()
        return tag[0] if (tag := TAG.match(opening)) else opening or "{"

    @property
    def is_bare(self) -> bool:
        """Whether only an offered tool's name tells a call from any other JSON."""
        return self.syntax == "object" and not TAG.search(self.opening)

    @property
    def with_json_arguments(self) -> "CallForm":
        """The nearest form in which a grammar can hold the arguments to a schema."""
        if self.trigger == TAGGED_JSON.trigger and self.syntax in ("object", "pairs"):
            return TAGGED_JSON
        if self.syntax not in ("python", "pairs"):
            return self
        opening = f"{self.trigger}\n" if TAG.fullmatch(self.trigger) else ""
        closing = "".join(f"\n{tag}" for tag in TAG.findall(self.closing)[-1:] if opening)
        return CallForm(opening, f"{closing}\n{opening}", closing)

    @property
    def variants(self) -> tuple["CallForm", ...]:
        """The forms to read. Models stray from their own in known ways."""
        if self.is_bare:
            return self, _FENCED_JSON
        shared = (TAGGED_JSON, _TAGGED_PAIRS) if self.trigger == TAGGED_JSON.trigger else ()
        return tuple(dict.fromkeys((*shared, self, self.with_json_arguments)))


BARE_JSON = CallForm("", "\n", "")
TAGGED_JSON = CallForm("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
_FENCED_JSON = CallForm("```json\n", "\n", "\n```")
_TAGGED_PAIRS = CallForm(
    "<tool_call>\n<function=",
    "\n</function>\n</tool_call>\n<tool_call>\n<function=",
    "\n</function>\n</tool_call>",
    "pairs",
    after_name=">\n",
    pairs=Pairs("<parameter=", ">\n", ">\n", "\n</parameter>"),
)


@dataclass(frozen=True)
class ReasoningMarks:
    opening: str
    closing: str


@dataclass(frozen=True)
class MessageForm:
    calls: CallForm | None = None
    reasoning: ReasoningMarks | None = None
    answer_opening: str = ""
    answer_closing: str = ""

    @property
    def header(self) -> tuple[str, str] | None:
        """Where each part of a message names its channel: the tags around that name."""
        tags = TAG.findall(self.answer_opening)
        return (tags[0], tags[-1]) if len(tags) > 1 else None

    @property
    def marks(self) -> str:
        """All of them, in no order."""
        parts = [self.calls, self.calls and self.calls.pairs, self.reasoning, self]
        values = [value for part in parts if part for value in vars(part).values()]
        return "\n".join(value for value in values if isinstance(value, str))
