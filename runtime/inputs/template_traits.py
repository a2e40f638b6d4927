"""What a chat template shows of how its model reasons and calls tools.

It is learned by rendering sample messages, and only when a request needs it.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, Tokenizer

from aotpack.runtime.engine.grammars.constraint import Thinking
from aotpack.runtime.inputs.call_learning import NAME, SAMPLE, learn_calls
from aotpack.runtime.inputs.chat_template import variables_of
from aotpack.runtime.inputs.mark_learning import learn_answer_marks, learn_reasoning
from aotpack.runtime.inputs.sample_turns import Samples, calling
from aotpack.runtime.inputs.tool_history import TemplateNeeds
from aotpack.runtime.outputs.message_form import (
    BARE_JSON,
    TAG,
    TAGGED_JSON,
    CallForm,
    MessageForm,
    ReasoningState,
)

if TYPE_CHECKING:
    from aotpack.runtime.outputs.response_template.fields import ResponseTemplate

_log = logging.getLogger("aotpack")


class TemplateTraits:
    def __init__(
        self,
        template: str,
        tokenizer: Tokenizer,
        special_tokens: Mapping[str, str] | None = None,
        end_ids: Collection[int] = (),
        response_template: Any = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._source, self._response_template = template, response_template
        self.endings = {id_: tokenizer.decode([id_], skip_special_tokens=False) for id_ in end_ids}
        self._samples = Samples(template, special_tokens or {}, self.endings.values())

    @cached_property
    def variables(self) -> frozenset[str]:
        return variables_of(self._source)

    @cached_property
    def form(self) -> MessageForm:
        form = self._learned[0]
        return form if form.calls else replace(form, calls=self._described_form)

    @property
    def reasons(self) -> bool:
        return self.form.reasoning is not None

    @cached_property
    def needs(self) -> TemplateNeeds:
        return replace(self._learned[1], complete_tools=not self._samples.lists(bare=True))

    @cached_property
    def lists_tools(self) -> bool:
        """Its list would lead the model to a form of call, so that form must be known."""
        is_known = self.form.calls or self._has_calls_field
        return bool(is_known) and self._samples.lists(bare=False)

    @cached_property
    def replays_calls(self) -> bool:
        if self._learned[0].calls:
            return True
        return self._has_calls_field and NAME in self._samples.written(calling([SAMPLE]))

    @cached_property
    def response_template(self) -> "ResponseTemplate | None":
        if self._response_template is None:
            return None
        from aotpack.runtime.outputs.response_template import fields  # few models have one

        try:
            return fields.ResponseTemplate(self._response_template)
        except ValueError as error:
            _log.warning("The model's response_template is not used, since %s.", error)
            return None

    @cached_property
    def added_tokens(self) -> dict[int, AddedToken]:
        return dict(self.tokenizer.get_added_tokens_decoder())

    @cached_property
    def mark_ids(self) -> dict[str, int]:
        """The added tokens among the marks."""
        calls = self.form.calls or BARE_JSON
        marks = self.form.marks + calls.with_json_arguments.closing
        tokens = self.added_tokens.items()
        return {t.content: id_ for id_, t in tokens if t.content.strip() and t.content in marks}

    def has_special_marks(self, with_calls: bool) -> bool:
        """Whether a parser would miss some of them, if special tokens were skipped."""
        marks = replace(self.form, calls=self.form.calls if with_calls else None).marks
        return any(
            self.added_tokens[id_].special for text, id_ in self.mark_ids.items() if text in marks
        )

    def reasoning_after(self, prompt: Sequence[int], begun: str = "") -> ReasoningState:
        """Some templates open the reasoning themselves, and some close it to forbid it.

        `begun` is the text of a message that the model is to continue.
        """
        if not (marks := self.form.reasoning):
            return "over"
        if begun.lstrip().startswith(marks.opening) and marks.closing not in begun:
            return "open"
        length = 16 + len(marks.opening) + len(marks.closing)
        tail = self.tokenizer.decode(list(prompt[-length:]), skip_special_tokens=False).rstrip()
        if tail.endswith(marks.closing) and not self.form.header:
            return "over"
        return "open" if tail.endswith(marks.opening) else "possible"

    def thinking(self, state: ReasoningState, may_call: bool) -> Thinking | None:
        """The tokens with which a grammar can skip the reasoning, if there are such."""
        marks, calls, ids = self.form.reasoning, self.form.calls, self.mark_ids
        if state == "over" or not marks or not (opener := TAG.match(marks.opening)):
            return None
        if opener[0] not in ids or marks.closing not in ids:
            return None
        return Thinking(
            opener=ids[opener[0]],
            closer=ids[marks.closing],
            gap=self._single_token("\n\n"),
            is_open=state == "open",
            call_opener=ids.get(calls.trigger) if may_call and calls else None,
            blank=self._single_token(" "),
        )

    def _single_token(self, text: str) -> int | None:
        ids = self.tokenizer.encode(text, add_special_tokens=False).ids
        return ids[0] if len(ids) == 1 else None

    @property
    def _has_calls_field(self) -> bool:
        return bool(self.response_template and self.response_template.reads_calls)

    @cached_property
    def _learned(self) -> tuple[MessageForm, TemplateNeeds]:
        calls, needs = learn_calls(self._samples)
        call = needs.adapt(calling([SAMPLE]))
        answer_marks = learn_answer_marks(self._samples, call) if calls else ("", "")
        form = MessageForm(calls, None, *answer_marks)
        reasoning, key = learn_reasoning(self._samples, call, form.header)
        return replace(form, reasoning=reasoning), replace(needs, reasoning_key=key)

    @property
    def _described_form(self) -> CallForm | None:
        """Some templates only tell the model how to call, and write no past call."""
        has_body = '"arguments' in self._source or "<function=" in self._source
        return TAGGED_JSON if TAGGED_JSON.trigger in self._source and has_body else None
