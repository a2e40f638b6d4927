"""Keeps a file's name or a request's text from steering the terminal that shows it."""


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
