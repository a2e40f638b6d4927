"""Separates a model's reasoning from its answer, however the streamed text is split."""

from aotpack.runtime.outputs.tags import CALL, END_THINK, THINK, ReasoningState, split_at_tag
from aotpack.runtime.outputs.tool_call_body import Call, Schemas, leading_call


class ReasoningParser:
    """Reasoning counts only at the very start, so an answer may mention the tags."""

    def __init__(
        self, state: ReasoningState, schemas: Schemas | None = None, call_opening: str = CALL
    ) -> None:
        """With `schemas`, a whole tool call in the reasoning goes to `calls` and not its text."""
        self.calls: list[Call] = []
        self._state = state
        self._schemas = schemas or {}
        self._tags = [END_THINK, call_opening] if schemas else [END_THINK]
        self._held = ""
        self._follows_tag = state == "open"  # line breaks after a tag belong to it

    @property
    def is_open(self) -> bool:
        return self._state == "open"

    def push(self, text: str, final: bool) -> tuple[str, str]:
        """Gives what is new in the reasoning and in the answer."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._state == "possible":
            start = text.lstrip()
            if start.startswith(THINK):
                text, self._state, self._follows_tag = start[len(THINK) :], "open", True
            elif THINK.startswith(start) and not final:
                self._held = text
                return "", ""
            else:
                self._state = "over"
        while self._state == "open":
            before, tag, text = split_at_tag(self._trimmed(text), self._tags, final)
            reasoning += before
            if tag.endswith(END_THINK):
                self._state, self._follows_tag = "over", True
            elif not tag or (found := leading_call(text, self._schemas, final)) is None:
                self._held = tag + text
                return reasoning, ""
            elif (call := found[0]) and call[0] in self._schemas:  # or it only shows the form
                self.calls.append(call)
                text = text[found[1] :]
            else:
                reasoning += tag
        return reasoning, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._follows_tag:
            text = text.lstrip("\n")
            self._follows_tag = not text
        return text
