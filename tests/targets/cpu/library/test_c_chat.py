"""Messages from C, against the Python runtime's rendering of the chat template."""

import random

import numpy as np
import pytest

from aotpack.runtime.inputs.messages import normalize
from aotpack.runtime.inputs.prompts import CHAT, InputProcessor
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.targets.cpu.build.library_chat import chat_tables
from aotpack.targets.cpu.run.sections import pack_sections, read_sections
from support.c_library import LibraryError, Model, c_image, c_message, c_prompt
from support.chat_templates import OF_PARTS, OF_TEXT

THINKING = ({}, {"enable_thinking": True}, {"enable_thinking": False})
PLAIN = ["Hello", "it's 12 élèves", "中文", "a\nb", "user", "%s {{ 1 }}", "\1\2", "<think>"]
BLANKS = [" ", "\n", "\n\n", "\t\r", "\x1c\x85", "\xa0", "\u2003\u3000", "\u200b"]
ODD = ["</think>", "<tool_response>", "</tool_response>", "/no_think", "\r\n", ""]
SPECIAL = ["<|im_end|>", "<|image_pad|>", "<image>", "<|im_", "start|>"]
MEDIA = {
    "image": c_image(np.zeros((32, 32, 3), np.uint8)),
    "video": c_image(np.zeros((2, 32, 32, 3), np.uint8), fps=1),
}


class Retemplated:
    """A package with another chat template, which saves a build."""

    def __init__(self, path, template):
        package = Package.open(path)
        self.manifest, self.text = package.manifest, package.text
        chat = package.json(CHAT) | {"templates": {"default": template} if template else {}}
        self.json = {CHAT: chat}.get


@pytest.fixture
def retemplated(unpacked, tmp_path_factory):
    """retemplated(path, template) is the package and its folder."""

    def get(path, template):
        package, folder = Retemplated(path, template), tmp_path_factory.mktemp("retemplated")
        for file in unpacked(path).iterdir():
            if file.name != "model.bin":
                (folder / file.name).symlink_to(file)
        sections = read_sections((unpacked(path) / "model.bin").read_bytes())
        others = {name: each for name, each in sections.items() if not name.startswith("chat.")}
        (folder / "model.bin").write_bytes(pack_sections(others | chat_tables(package)))
        return package, folder

    return get


def ordinary_chat(rng, kinds):
    def text(start=""):
        pieces = [rng.choice(PLAIN), *rng.choices(PLAIN + BLANKS + SPECIAL * (not kinds), k=2)]
        return start + "".join(rng.sample(pieces, rng.randint(1, 3)) + pieces[:1] + blank())

    def blank():
        return rng.choices(BLANKS, k=rng.randrange(3))

    def question():
        media = rng.choices(kinds, k=rng.randrange(4)) if kinds else []
        return ("user", "" if media and rng.random() < 0.3 else text(), *media)

    chat = [("system", text())] * rng.randrange(2)
    for _ in range(rng.randrange(4)):
        thought = rng.choice(["", f"<think>\n{text()}\n</think>\n\n"])
        chat += [question(), ("assistant", text(thought))]
    return [*chat, question()]


def odd_chat(rng, kinds):
    chat = ordinary_chat(rng, kinds)
    for _ in range(rng.randint(1, 3)):
        index, edit = rng.randrange(len(chat)), rng.randrange(6)
        role, text, *media = chat[index]
        if edit == 0 and len(chat) > 1:
            del chat[rng.choice([index, -1])]
        elif edit == 1:
            chat.insert(index, chat[index])
        else:
            pieces = rng.choices([*ODD, *BLANKS, text, text], k=rng.randrange(4))
            text = f"<tool_response>{text}</tool_response>" if edit == 2 else "".join(pieces)
            chat[index] = (role, text, *media)
    return chat


def ours(model, chat, thinking=0):
    messages = [c_message(role, text, *map(MEDIA.get, media)) for role, text, *media in chat]
    return model.tokenize(messages, thinking=thinking)


def theirs(inputs, model, chat, thinking=0):
    messages = []
    for role, text, *media in chat:
        parts = [{"type": kind} for kind in media] + [{"type": "text", "text": text}] * bool(text)
        messages.append({"role": role, "content": parts if media else text})
    messages, sources = normalize(messages, inputs.placeholders)
    rendered = inputs.render(messages, THINKING[thinking])
    if not sources:
        return inputs.encode_rendered(rendered)
    # The library expands the placeholders on both sides, since that has tests of its own.
    plain = inputs.plain.render(messages, THINKING[thinking])
    return model.tokenize(c_prompt(plain, [MEDIA[each.kind] for each in sources], verbatim=True))


def check_random_chats(package, folder, rounds):
    """Ordinary chats are never refused. Returns how many odd ones were not."""
    inputs = InputProcessor(package, EngineOptions(split_special_tokens=True))
    inputs.plain = InputProcessor(package, EngineOptions())
    rng, taken = random.Random(0), 0
    with Model(folder) as model:
        assert model.info.takes_messages
        for _ in range(rounds):
            kinds, thinking = list(inputs.placeholders) * rng.randrange(2), rng.randrange(3)
            chat = ordinary_chat(rng, kinds)
            assert ours(model, chat, thinking) == theirs(inputs, model, chat, thinking), chat
            chat = odd_chat(rng, kinds)
            try:
                ids = ours(model, chat, thinking)
            except LibraryError as error:
                assert str(error).startswith("UNSUPPORTED"), chat
                continue
            assert ids == theirs(inputs, model, chat, thinking), chat
            taken += 1
    return taken


ROUNDS = pytest.mark.parametrize("rounds", [40, pytest.param(1500, marks=pytest.mark.slow)])


@ROUNDS
@pytest.mark.parametrize("name", OF_PARTS | OF_TEXT)
def test_random_chats_get_pythons_ids_or_are_refused(package, retemplated, name, rounds):
    path = package("qwen3_vl") if name in OF_PARTS else package("qwen3", "int8")
    taken = check_random_chats(*retemplated(path, (OF_PARTS | OF_TEXT)[name]), rounds)
    assert taken > rounds / 4


@pytest.mark.parametrize("name", ["qwen3_vl", "smolvlm"])
def test_a_build_derives_the_forms(package, unpacked, name):
    path = package(name)
    assert check_random_chats(Package.open(path), unpacked(path), 40) > 30
