"""The forms of a chat's turns, for library/prompt/chat.c."""

import struct
from collections.abc import Mapping
from functools import partial
from typing import Any

from aotpack.runtime.inputs.prompts import CHAT, InputProcessor
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.targets.cpu.build.tables.chat_derivation import derive, with_other_ending
from aotpack.targets.cpu.build.tables.chat_forms import Chat, Forms, Part, Refusal
from aotpack.targets.cpu.build.tables.chat_source import THINKING, read_source

_KINDS = {Part.PICTURE: "image", Part.CLIP: "video"}
_ROLES = ("system", "user", "assistant")
# In the order of aotpack_thinking.
_THINKING: list[dict[str, bool]] = [{}, {THINKING: True}, {THINKING: False}]


def chat_tables(package: Package) -> dict[str, bytes]:
    try:
        return _sections(_forms_by_thinking(package))
    except Exception as error:  # a template is a program, and the package works without its forms
        return _sections([_refusing(f"its chat template could not be read: {error!r}")])


def _forms_by_thinking(package: Package) -> list[Forms]:
    """Only the first, if the template does not read `enable_thinking`."""
    if "pooling" in package.manifest["model"]:
        return [_refusing("it does not generate")]
    if "default" not in package.json(CHAT)["templates"]:
        return [_refusing("it has no chat template, so give it plain text")]
    inputs = InputProcessor(package, EngineOptions())
    placeholders = {
        part: inputs.placeholders[kind]
        for part, kind in _KINDS.items()
        if kind in inputs.placeholders
    }
    source = read_source(inputs.chat_template)
    usual, *others = (partial(_render, inputs, each) for each in _THINKING)
    tables = [derive(usual, placeholders, source)]
    for other in others if THINKING in inputs.chat_template else ():
        table = with_other_ending(tables[0], usual, other) if source.thinking_only_ends else None
        tables.append(table or derive(other, placeholders, source))
    return tables


def _render(
    inputs: InputProcessor, thinking: Mapping[str, bool], chat: Chat, variables: Mapping[str, Any]
) -> str:
    messages = []
    for role, text, media in chat:
        parts = [{"type": _KINDS[part]} for part in media]
        parts += [{"type": "text", "text": text}] if text else []
        messages.append({"role": role, "content": parts if media else text})
    return inputs.render(messages, {**thinking, **variables})


def _refusing(reason: str) -> Forms:
    return Forms(refusals=[Refusal(f"this model takes no messages: {reason}")])


def _sections(tables: list[Forms]) -> dict[str, bytes]:
    """library/prompt/chat.h has these records."""
    strings, offsets = bytearray(), dict[str, int]()

    def offset(text: str) -> int:
        if "\0" in text:
            raise ValueError("it holds a NUL")
        if text not in offsets:
            offsets[text] = len(strings)
            strings.extend(text.encode() + b"\0")
        return offsets[text]

    sections = {}
    for number, table in enumerate(tables):
        sections[f"chat.{number}.reasoning"] = struct.pack(
            "<2I", offset(table.reasoning_end), table.after_reasoning
        )
        sections[f"chat.{number}.forms"] = b"".join(
            struct.pack("<8BI", *joint, *form.trim, *form.system_trim, offset(form.markup))
            for joint, form in table.forms.items()
        )
        sections[f"chat.{number}.refusals"] = b"".join(
            struct.pack("<4I", traits, _ROLES.index(role), offset(phrase), offset(reason))
            for reason, traits, role, phrase in table.refusals
        )
    return sections | {"chat.strings": bytes(strings)}
