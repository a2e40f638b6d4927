"""Renders sample turns through a chat template, to see what its model would write."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.chat_template import ChatTemplate
from aotpack.runtime.inputs.messages import with_parts
from aotpack.runtime.inputs.tool_history import Message, TemplateNeeds
from aotpack.runtime.outputs.call_arguments import Call

ANSWER = "sample_answer"
IDS = ("sampleId1", "sampleId2")
_QUESTION, _LISTED = "sample_question", "listed_function"
_BARE_TOOL = {"type": "function", "function": {"name": _LISTED}}
_TOOL = TemplateNeeds(complete_tools=True).adapt_tool(_BARE_TOOL)


def answering(text: str = ANSWER) -> Message:
    return {"role": "assistant", "content": text}


def calling(calls: Sequence[Call], ids: Sequence[str] = IDS) -> Message:
    made = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id_, (name, arguments) in zip(ids, calls, strict=False)
    ]
    return answering("") | {"tool_calls": made}


class Samples:
    """Each text is what follows the user's words, and is empty if the template refuses."""

    def __init__(
        self, source: str, special_tokens: Mapping[str, str], endings: Collection[str]
    ) -> None:
        self.source, self._special_tokens, self._endings = source, special_tokens, endings

    def written(self, turn: Message) -> str:
        return self._render([turn], add_generation_prompt=False).rpartition(_QUESTION)[2]

    def prompt(self, **variables: Any) -> str:
        return self._render([], **variables).rpartition(_QUESTION)[2]

    @cached_property
    def around_answer(self) -> tuple[str, str]:
        before, found, after = self.written(answering()).partition(ANSWER)
        return (before, after) if found else ("", "")

    def lists(self, *, bare: bool) -> bool:
        """Whether it lists a tool. A `bare` one has only a name."""
        return _LISTED in self._render([], tools=[_BARE_TOOL if bare else _TOOL])

    def until_end(self, text: str) -> str:
        """The model's text stops before an end token."""
        for ending in filter(None, self._endings):
            text = text.partition(ending)[0]
        return text

    def _render(self, turns: list[Message], **variables: Any) -> str:
        """Some templates need a list of parts in place of a string."""
        messages = [{"role": "user", "content": _QUESTION}, *turns]
        for each in (messages, list(map(with_parts, messages))):
            try:
                template = ChatTemplate(self.source, self._special_tokens)
                if _QUESTION in (text := template.render(each, {"tools": [_TOOL], **variables})):
                    return text
            except RequestError:
                continue
        return ""
