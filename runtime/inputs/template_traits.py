"""What a model's chat template says about how the model reasons and calls tools."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from aotpack.runtime.engine.grammars.constraint import Thinking
from aotpack.runtime.inputs.chat_template import variables_of
from aotpack.runtime.outputs.tags import CALL, END_CALL, END_THINK, THINK, ReasoningState


class TemplateTraits:
    def __init__(self, template: str, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.variables = variables_of(template)
        self.lists_tools = "tools" in self.variables
        self.replays_calls = "tool_calls" in template
        # Qwen's two forms: a JSON object between the tags, or <function=...> and its parameters.
        has_known_body = '"arguments' in template or "<function=" in template
        self.tags_calls = CALL in template and has_known_body
        self.reasons = THINK in template or END_THINK in template

        added = tokenizer.get_added_tokens_decoder()
        tags = [tag for tag in (THINK, END_THINK, CALL, END_CALL) if tag in template]
        self.tag_ids = {token.content: id_ for id_, token in added.items()}
        self.has_special_tags = any(t.special and t.content in tags for t in added.values())

    def reasoning_after(self, prompt: Sequence[int], begun: str = "") -> ReasoningState:
        """Some templates open the reasoning themselves, and some close it to forbid it.

        `begun` is the text of a message that the model is to continue.
        """
        if self.reasons and begun.lstrip().startswith(THINK) and END_THINK not in begun:
            return "open"
        tail = self._tokenizer.decode(list(prompt[-16:]), skip_special_tokens=False).rstrip()
        if not self.reasons or tail.endswith(END_THINK):
            return "over"
        return "open" if tail.endswith(THINK) else "possible"

    def thinking(self, state: ReasoningState, may_call: bool) -> Thinking | None:
        """The tokens with which a grammar can skip the reasoning, if there are such."""
        if state == "over" or not {THINK, END_THINK} <= self.tag_ids.keys():
            return None
        return Thinking(
            opener=self.tag_ids[THINK],
            closer=self.tag_ids[END_THINK],
            gap=self._single_token("\n\n"),
            is_open=state == "open",
            call_opener=self.tag_ids.get(CALL) if may_call and self.tags_calls else None,
            blank=self._single_token(" "),
        )

    def _single_token(self, text: str) -> int | None:
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids[0] if len(ids) == 1 else None
