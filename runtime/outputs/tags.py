"""The tags around reasoning and tool calls, and how to find them in streamed text."""

from collections.abc import Collection
from typing import Literal

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"

ReasoningState = Literal["possible", "open", "over"]


def split_at_tag(text: str, tags: Collection[str], final: bool) -> tuple[str, str, str]:
    """Gives (the text before the first of the tags, that tag with the blanks before it, the rest).

    Until a tag comes, the second is empty and the rest is what might yet be the start of one.
    """
    if present := [tag for tag in tags if tag in text]:
        before, tag, after = text.partition(min(present, key=text.index))
        kept = before.rstrip()
        return kept, before[len(kept) :] + tag, after
    if final:
        return text, "", ""
    begun = max(size for tag in tags for size in range(len(tag)) if text.endswith(tag[:size]))
    before = text[: len(text) - begun].rstrip()
    return before, "", text[len(before) :]
