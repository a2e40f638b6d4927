"""Separates a model's reasoning from its answer, however the text is cut into pieces."""

from aotpack.runtime.chat.dialect import END_THINK, THINK, ReasoningState
from aotpack.runtime.chat.tags import split_at_tag


class ReasoningParser:
    """Reasoning counts only at the very start, so an answer may speak of the tags."""

    def __init__(self, state: ReasoningState) -> None:
        self._state = state
        self._held = ""
        self._follows_tag = state == "open"  # line breaks after a tag belong to it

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
        if self._state == "open":
            reasoning, found, text = split_at_tag(self._trimmed(text), END_THINK, final)
            if not found:
                self._held = text
                return reasoning, ""
            self._state, self._follows_tag = "over", True
        return reasoning, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._follows_tag:
            text = text.lstrip("\n")
            self._follows_tag = not text
        return text
