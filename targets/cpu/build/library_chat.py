"""The forms of a chat's turns, for library/chat.c."""

from aotpack.runtime.package import Package


def chat_tables(package: Package) -> dict[str, bytes]:
    return {}
