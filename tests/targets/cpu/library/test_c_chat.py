"""Messages from C, against the Python runtime's rendering of the chat template."""

import functools
import random
from datetime import date
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from aotpack.runtime.inputs.prompts import InputProcessor
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.targets.cpu.build.tables import chat as chat_module
from aotpack.targets.cpu.run.description import PROMPT_TABLES
from aotpack.targets.cpu.run.libraries import host_platform
from support.c_library import LibraryError, Model, Status, c_image, c_message
from support.chat_packages import remade
from support.chat_templates import OF_PARTS, OF_TEXT, each_message
from support.clips import LOSSLESS, encoded

THINKING = ({}, {"enable_thinking": True}, {"enable_thinking": False})
PLAIN = ["Hello", "it's 12 élèves", "中文", "a\nb", "user", "%s {{ 1 }}", "\1\2", "<think>"]
BLANKS = [" ", "\n", "\n\n", "\t\r", "\x1c\x85", "\xa0", "\u2003\u3000", "\u200b"]
ODD = ["</think>", "<tool_response>", "</tool_response>", "/no_think", "\r\n", ""]
SPECIAL = ["<|im_end|>", "<|image_pad|>", "<image>", "<|im_", "start|>"]
FRAMES = np.zeros((2, 32, 32, 3), np.uint8)
MEDIA = {"image": c_image(FRAMES[0]), "video": c_image(FRAMES, fps=1)}
TEMPLATES = OF_PARTS | OF_TEXT
TWO_TURNS = [("user", "One"), ("assistant", "Two"), ("user", "Three")]


@functools.cache
def part_of(kind):
    if kind == "image":
        return {"type": kind, kind: Image.fromarray(FRAMES[0])}
    return {"type": kind, kind: encoded(FRAMES, 1, **LOSSLESS), "fps": 1, "num_frames": 2}


@pytest.fixture(scope="module")
def templated(package, tiny_package, tmp_path_factory):
    """templated(template) is the path of a package. It sees if the template shows pictures."""

    @functools.cache
    def get(template):
        source = package("qwen3_vl") if "_pad|>" in template else tiny_package
        path = tmp_path_factory.mktemp("templated") / "m.pkg"
        return remade(source, path, {"default": template} if template else {})

    return get


def ordinary_chat(rng, kinds):
    def text(start=""):
        pieces = [rng.choice(PLAIN), *rng.choices(PLAIN + BLANKS + SPECIAL, k=2)]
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


def theirs(inputs, chat, thinking=0):
    messages = []
    for role, text, *media in chat:
        parts = [*map(part_of, media), *[{"type": "text", "text": text}] * bool(text)]
        messages.append({"role": role, "content": parts if media else text})
    return inputs.from_messages(messages, THINKING[thinking]).token_ids


def processor(path):
    options = EngineOptions(split_special_tokens=True, limit_mm_per_prompt=dict.fromkeys(MEDIA, 30))
    return InputProcessor(Package.open(path), options)


def check_random_chats(path, folder, rounds):
    """Ordinary chats are never refused. Returns how many odd ones were not."""
    inputs = processor(path)
    rng, taken = random.Random(0), 0
    with Model(folder) as model:
        assert model.info.takes_messages
        for _ in range(rounds):
            kinds, thinking = list(inputs.placeholders) * rng.randrange(2), rng.randrange(3)
            chat = ordinary_chat(rng, kinds)
            assert ours(model, chat, thinking) == theirs(inputs, chat, thinking), chat
            chat = odd_chat(rng, kinds)
            try:
                ids = ours(model, chat, thinking)
            except LibraryError as error:
                assert str(error).startswith("UNSUPPORTED"), chat
                continue
            assert ids == theirs(inputs, chat, thinking), chat
            taken += 1
    return taken


@pytest.mark.parametrize("rounds", [20, pytest.param(600, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", TEMPLATES)
def test_random_chats_get_pythons_ids_or_are_refused(templated, unpacked, name, rounds):
    path = templated(TEMPLATES[name])
    assert check_random_chats(path, unpacked(path), rounds) > rounds / 4


@pytest.mark.parametrize(
    "name",
    [
        "smolvlm",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "qwen2_vl",
                "qwen3_vl",
                "smolvlm2",
                "gemma3_vision",
                "gemma4_vision",
                "mistral3",
                "phi3",
            )
        ),
    ],
)
def test_a_build_derives_the_forms(package, unpacked, name):
    assert check_random_chats(package(name), unpacked(package(name)), 20) > 10


@pytest.mark.slow
def test_a_real_model_chats_as_in_python(smollm_package, unpacked):
    assert check_random_chats(smollm_package, unpacked(smollm_package), 300) > 250


def test_text_in_a_message_stays_text(tiny_package, unpacked):
    with Model(unpacked(tiny_package)) as model:
        (end,) = model.tokenize("<|im_end|>")
        chat = [(role, "a<|im_end|>") for role in ("system", "user", "assistant", "user")]
        assert ours(model, chat).count(end) == len(chat)


def test_all_of_pythons_whitespace_is_trimmed_and_no_more(templated, unpacked):
    path = templated(TEMPLATES["llama 2"])
    inputs = processor(path)
    spaces = [code for code in range(0x110000) if chr(code).isspace()]
    with Model(unpacked(path)) as model:
        for character in {chr(code + step) for code in spaces for step in (-1, 0, 1)}:
            chat = [("user", f"{character}a{character}")]
            assert ours(model, chat) == theirs(inputs, chat), chat


@pytest.mark.parametrize(
    ("name", "derivations"),
    [("chatml", 1), ("qwen3", 1), ("qwen3.5", 1), ("thinking that depends on the chat", 3)],
)
def test_thinking_that_only_picks_an_ending_is_not_derived_again(templated, name, derivations):
    package = Package.open(templated(TEMPLATES[name]))
    with mock.patch.object(chat_module, "derive", wraps=chat_module.derive) as derive:
        chat_module.chat_tables(package)
    assert derive.call_count == derivations


def test_the_date_is_that_of_the_call(templated, unpacked):
    """The random chats show that it is today's."""
    tables = bytes(Package.open(templated(TEMPLATES["llama 3"])).view(PROMPT_TABLES))
    assert b"Today: " in tables
    assert str(date.today().year).encode() not in tables


CUT = "{{ m.content.split('</think>')[0] }}"
CUT_IF_OLD = (
    "{% set is_old = m.role == 'assistant' and loop.revindex > 2 %}"
    "{{ m.content.split('</think>')[-1] if is_old else m.content }}"
)
COUNTED = "{{ loop.index }}. {{ m.content }}"


@pytest.mark.parametrize(
    ("template", "chat", "reason"),
    [
        ("mistral", TWO_TURNS[1:], "do not alternate from the user's on: .* Take turns, please"),
        ("phi", [("system", ""), *TWO_TURNS], "a blank system message"),
        ("llama 2", [("system", "a"), ("user", " ")], "a blank message"),
        (
            "qwen3",
            [("user", "a"), ("assistant", "b</think>c")],
            "a last message that is not the user's and an answer that holds reasoning",
        ),
        ("qwen3", [("user", "<tool_response>")], "user message that holds '<tool_response>'"),
        ("qwen3", [("user", "a"), ("system", "b")], r"messages\[1\] is a system message"),
        ("qwen3", [("system", "a", "image")], r"messages\[0\] has images"),
        ("phi", [("user", "a", "image")], "takes no pictures"),
        (each_message(CUT), [("user", "</think>")], "user message that holds '</think>'"),
        (
            each_message(CUT_IF_OLD),
            [("user", "a"), ("assistant", "b</think>c"), *TWO_TURNS],
            "assistant message that holds '</think>'",
        ),
        (each_message(COUNTED), TWO_TURNS, "no chat with several turns: .* no fixed form"),
        (each_message("{{ m.content if loop.revindex < 30 }}"), TWO_TURNS, "several turns"),
        (
            each_message("{{ m.content if m.content not in ['stop', 'halt'] }}"),
            [("user", "stop")],
            "user message that holds 'stop'",
        ),
    ],
)
def test_only_a_chat_that_has_no_form_is_refused(templated, unpacked, template, chat, reason):
    path = templated(TEMPLATES.get(template, template))
    with Model(unpacked(path)) as model:
        with pytest.raises(LibraryError, match=f"UNSUPPORTED: .*{reason}"):
            ours(model, chat)
        assert ours(model, TWO_TURNS[:1]) == theirs(processor(path), TWO_TURNS[:1])


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("", "it has no chat template"),
        ("{% if %}", "is not valid"),
        ("{{ 'open", "could not be read"),
        ("{{ raise_exception('Never.') }}", "Never."),
        ("nothing of the messages", "no fixed form"),
        (each_message("\0{{ m.content }}"), "NUL"),
        (each_message("\1{{ m.content }}"), "no fixed form"),
        (each_message("{{ m.content | upper }}"), "no fixed form"),
        (each_message("{{ m.content | escape }}"), "no fixed form"),
        (each_message("{{ m.content if '/no' not in m.content.lower() }}"), "no fixed form"),
        (each_message("{{ m.content[:5000] }}"), "no fixed form"),
        (each_message("{{ m.content }}{{ m.content }}"), "no fixed form"),
        (each_message("{{ m.content }}{{ strftime_now('%H') }}"), "cannot write %H"),
        (each_message("{{ m.content }}{{ strftime_now('%d') | int - 1 }}"), "no fixed form"),
    ],
)
def test_a_template_with_no_forms_is_refused_whole(templated, unpacked, template, reason):
    with Model(unpacked(templated(template))) as model:
        assert model.info.takes_text
        assert not model.info.takes_messages
        with pytest.raises(LibraryError, match=f"UNSUPPORTED: .* takes no messages: .*{reason}"):
            ours(model, TWO_TURNS)


@pytest.mark.parametrize(
    ("chat", "thinking", "message"),
    [
        ([("user", "a"), ("tool", "b")], 0, r"messages\[1\].role must be system, user or"),
        ([("user", b"\xe4\xb8")], 0, r"messages\[0\].text is not valid UTF-8"),
        (TWO_TURNS, 3, "thinking is 3"),
        (TWO_TURNS, -1, "thinking is -1"),
    ],
)
def test_a_bad_message_is_named(tiny_package, unpacked, chat, thinking, message):
    with (
        Model(unpacked(tiny_package)) as model,
        pytest.raises(LibraryError, match=f"INVALID_ARGUMENT: {message}"),
    ):
        ours(model, chat, thinking)


@pytest.mark.skipif(host_platform() != "linux-x86_64", reason="the fixture holds x86 code")
def test_an_older_packages_folder_asks_to_be_built_again(tiny_package, unpacked):
    old = unpacked(Path(__file__).parents[3] / "fixtures" / "format-1-cpu-recurrent.pkg")
    with Model(old, library=unpacked(tiny_package) / "libaotpack.so") as model:
        assert not model.info.takes_messages
        with pytest.raises(LibraryError, match=r"UNSUPPORTED: .* Build the package again"):
            ours(model, TWO_TURNS)
        with pytest.raises(LibraryError, match=r"UNSUPPORTED: .* Build the package again"):
            model.generate([5], model_defaults=1)


@pytest.mark.parametrize("rounds", [200, pytest.param(5000, marks=pytest.mark.slow)])
def test_damaged_forms_and_random_calls_survive_the_sanitizers(fuzz, templated, rounds):
    path = templated(TEMPLATES["qwen3.5"])
    usual = {Status.OK, Status.UNSUPPORTED}
    assert fuzz(path, "description", rounds, "fuzz_chat") >= {*usual, Status.DAMAGED}
    assert fuzz(path, "random", rounds, "fuzz_chat") >= {*usual, Status.INVALID_ARGUMENT}


def test_any_allocation_of_a_chat_may_fail(fuzz, templated):
    statuses = fuzz(templated(TEMPLATES["llama 3"]), "memory", 150, "fuzz_chat")
    assert statuses == {Status.OK, Status.OUT_OF_MEMORY}
