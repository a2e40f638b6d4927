"""Finds a tag in text that arrives in pieces."""


def split_at_tag(text: str, tag: str, final: bool) -> tuple[str, bool, str]:
    """Gives (the text before the tag, whether it came, the rest).

    Blanks before the tag belong to it. Until it comes, the rest is what might yet be its start.
    """
    before, found, after = text.partition(tag)
    if found:
        return before.rstrip(), True, after
    if final:
        return text, False, ""
    begun = next((size for size in range(len(tag), 0, -1) if text.endswith(tag[:size])), 0)
    before = text[: len(text) - begun].rstrip()
    return before, False, text[len(before) :]
