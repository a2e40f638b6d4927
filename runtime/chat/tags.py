"""Finds a tag in text that arrives in pieces."""


def split_at_tag(text: str, tag: str, final: bool) -> tuple[str, str, str]:
    """Gives (the text before the tag, the tag with the blanks before it, the rest).

    Until the tag comes, the second is empty and the rest is what might yet be its start.
    """
    before, found, after = text.partition(tag)
    if found:
        kept = before.rstrip()
        return kept, before[len(kept) :] + tag, after
    if final:
        return text, "", ""
    begun = next((size for size in range(len(tag), 0, -1) if text.endswith(tag[:size])), 0)
    before = text[: len(text) - begun].rstrip()
    return before, "", text[len(before) :]
