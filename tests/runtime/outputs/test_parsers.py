"""Each text is read whole, a character at a time, and cut in two at every place."""

import json
import time
from collections import defaultdict
from itertools import chain
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models

from aotpack.runtime.inputs.chat_template import ChatTemplate
from aotpack.runtime.inputs.template_traits import TemplateTraits
from aotpack.runtime.outputs.message_form import TAGGED_JSON, CallForm, MessageForm, ReasoningMarks
from aotpack.runtime.outputs.message_parser import MessageParser

PUBLISHED = Path(__file__).parents[4] / "shared/checkpoints/published"
SCHEMAS = {
    "f": {
        "properties": {
            "s": {"type": "string"},
            "o": {"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]},
        },
        "$defs": {"text": {"enum": ["1", "2"]}},
    }
}
FORM_WITH_TAGS = MessageForm(TAGGED_JSON, ReasoningMarks("<think>", "</think>"))
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


def cuts(text):
    return [[text], [*text, ""], *([text[:place], text[place:]] for place in range(len(text) + 1))]


def pushed(parser, pieces):
    return [parser.push(piece, index == len(pieces) - 1) for index, piece in enumerate(pieces)]


def parser_in(state, schemas=SCHEMAS, form=FORM_WITH_TAGS, **options):
    return MessageParser(form, state, schemas, **options)


def read_calls(pieces, **options):
    text, calls = "", []
    for _, new_text, call_pieces in pushed(parser_in("over", **options), pieces):
        text += new_text
        for piece in call_pieces:
            if piece.name is not None:
                calls.append([piece.name, ""])
            assert piece.index == len(calls) - 1
            calls[-1][1] += piece.arguments
    return text, [tuple(call) for call in calls]


def xml(**arguments):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("state", "text", "reasoning", "answer"),
    [
        ("possible", "<think>\na\n\nb\n</think>\n\n  c\n", "a\n\nb", "  c\n"),
        ("possible", "\n<think></think>c", "", "c"),
        ("possible", "\nSay <think>a</think>", "", "\nSay <think>a</think>"),
        ("possible", "<thin", "", "<thin"),
        ("possible", "<think>a </thi", "a </thi", ""),
        ("open", "a < b</think>c</think>", "a < b", "c</think>"),
        ("over", "<think>a</think>", "", "<think>a</think>"),
    ],
)
def test_reasoning(state, text, reasoning, answer):
    for pieces in cuts(text):
        parts = [delta[:2] for delta in pushed(parser_in(state, {}), pieces)]
        assert ["".join(each) for each in zip(*parts, strict=True)] == [reasoning, answer]


@pytest.mark.parametrize(
    ("text", "content", "arguments"),
    [
        (f"Sure.\n{CALL}\n{CALL}\n", "Sure.", ['{"a": 1}'] * 2),
        (f"{CALL} Done.", "Done.", ['{"a": 1}']),
        (f"First. {CALL}\nThen.", "First.\nThen.", ['{"a": 1}']),
        (CALL.replace("}\n</tool_call>", ", and so on."), ", and so on.", ['{"a": 1}']),
        (CALL.replace("1", '5"') + "Done.", "Done.", ['{"a": 5"}}']),
        (CALL.replace("1", r'"}\"</tool_call>\\"'), "", [r'{"a": "}\"</tool_call>\\"}']),
        (CALL.removesuffix("</tool_call>"), "", ['{"a": 1}']),
        (CALL.replace("</tool_call>", "Done."), "Done.", ['{"a": 1}']),
        (CALL.replace("}}", "") + CALL, "", ['{"a": 1\n', '{"a": 1}']),
        (CALL[:42], "", ['{"a']),
        (CALL.removesuffix("</tool_call>") + CALL, "", ['{"a": 1}'] * 2),
        (f"With <tool_call> tags:\n{CALL}", "With <tool_call> tags:", ['{"a": 1}']),
        (f"<tool_call>{{oops}}\n{xml()}", "<tool_call>{oops}", ["{}"]),
        ('<tool_call>{"name": "f", "arguments": "null"}</tool_call>', "", ["{}"]),
        ('<tool_call>{"arguments": "{\\"a\\": 1}", "name": "f"}</tool_call>', "", ['{"a": 1}']),
        ('<tool_call>{"name": "f"}</tool_call>', "", ["{}"]),
        ("a <tool_call>b</tool_call> c <tool_ \n", None, []),
        ('So\n<tool_call>{"na', None, []),
        ("<tool_call><function=f>junk</function></tool_call>", None, []),
        (xml(), "", ["{}"]),
        (xml(s="true", b="True", n=1.5), "", ['{"s": "true", "b": true, "n": 1.5}']),
        (xml(o="1") + xml(o="None"), "", ['{"o": "1"}', '{"o": null}']),
        (xml(x='{"k": [1]}', y="NaN"), "", ['{"x": {"k": [1]}, "y": "NaN"}']),
        (
            xml(s=" a\n</parameter>b</tool_call>\n"),
            "",
            [r'{"s": " a\n</parameter>b</tool_call>\n"}'],
        ),
    ],
)
def test_tool_calls(text, content, arguments):
    expected = text if content is None else content, [("f", each) for each in arguments]
    for pieces in cuts(text):
        assert read_calls(pieces) == expected


OTHER, QUOTING = CALL.replace("1", "2"), CALL.replace("1", '"</think>"')
EXAMPLE = CALL.replace('"f"', '"function_name"')
GIVEN_UP = "<tool_call>\n<function=f>\n<parameter=a>\nand so on."
FORM = '<tool_call>\n{"name": <name>}\n</tool_call>'


@pytest.mark.parametrize(
    ("state", "text", "reasoning", "content", "arguments"),
    [
        ("open", f"Hm.\n{CALL}", "Hm.", "", [1]),
        ("open", f"Hm.\n{CALL}\n{CALL}", "Hm.", "", [1, 1]),
        ("open", f"Hm.\n{xml(a=1)}", "Hm.", "", [1]),
        ("open", f"Hm.{CALL.removesuffix('</tool_call>')}", "Hm.", "", [1]),
        ("open", f"Hm.{CALL.replace('</tool_call>', '</think>')}So.", "Hm.", "So.", [1]),
        ("open", f"Hm.\n{QUOTING}", "Hm.", "", ["</think>"]),
        ("open", f"Hm.\n{xml(a='</think>')}", "Hm.", "", ["</think>"]),
        ("possible", f"<think>Hm. {CALL} Yes.</think>Done.", "Hm. Yes.", "Done.", [1]),
        ("open", f"Hm.\n{CALL}</think>{CALL}", "Hm.", "", [1]),
        ("open", f"Hm.\n{CALL}</think>{OTHER}", "Hm.", "", [1, 2]),
        ("open", f"In <tool_call> tags.</think>{CALL}", "In <tool_call> tags.", "", [1]),
        ("open", f"Like {FORM}</think>No.", f"Like {FORM}", "No.", []),
        ("open", f"{CALL} or {CALL}</think>", " or", "", [1]),
        ("open", f"Like {EXAMPLE}</think>No.", f"Like {EXAMPLE}", "No.", []),
        ("open", f"{GIVEN_UP}</think>So.{xml(a=1)}", GIVEN_UP, "So.", [1]),
        ("open", f"{CALL[:30]}</think>{CALL}", CALL[:30], "", [1]),
        (
            "over",
            f"<think>In <tool_call>.</think>{CALL}",
            "",
            "<think>In <tool_call>.</think>",
            [1],
        ),
    ],
)
def test_calls_in_and_around_the_reasoning(state, text, reasoning, content, arguments):
    for pieces in cuts(text):
        parser = parser_in(state)
        thoughts, answers, calls = zip(*pushed(parser, pieces), strict=True)
        assert ("".join(thoughts), "".join(answers)) == (reasoning, content)
        found = defaultdict(str)
        for piece in chain(*calls):
            found[piece.index] += piece.arguments
        assert [json.loads(found[index])["a"] for index in range(len(found))] == arguments


def test_where_one_call_is_allowed_the_answers_outranks_the_reasonings():
    parser = parser_in("open", allows_several=False)
    (call,) = parser.push(f"{CALL}</think>{OTHER}", final=True).calls
    assert call.arguments == '{"a": 2}'


def test_reasoning_that_quotes_the_form_of_a_call_goes_on_streaming():
    text = f"Like {FORM} then"
    assert parser_in("open").push(text, final=False) == (text, "", [])


def test_arguments_stream_before_the_call_ends():
    (piece,) = parser_in("over").push(CALL[:42], final=False).calls
    assert (piece.name, piece.arguments) == ("f", '{"a')


def test_calls_with_no_tags():
    call = '{"name": "f", "arguments": {"a": {"b": "}"}}}'
    for pieces in cuts(f"{call}\n{call}"):
        assert read_calls(pieces, form=MessageForm()) == ("", [("f", '{"a": {"b": "}"}}')] * 2)


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        ('Sure.\n{"name": "f", "parameters": {"a": 1}}', "Sure.", 1),
        ('```json\n{\n  "name": "f",\n  "arguments": {"a": 1}\n}\n```', "", 1),
        ('{"type": "function", "name": "f", "parameters": {"a": 1}}', "", 1),
        ('{"name": "Ada", "arguments": {"a": 1}}', None, 0),
        ('{"name": "f", "age": 7}', None, 0),
        ('{"name": "f", "description": "d", "parameters": {"type": "object"}}', None, 0),
        ('```json\n{"a": {"name": 1}}\n```', None, 0),
    ],
)
def test_with_no_tags_only_an_offered_name_makes_a_call(text, content, count):
    expected = text if content is None else content, [("f", '{"a": 1}')] * count
    for pieces in cuts(text):
        assert read_calls(pieces, form=MessageForm()) == expected


def test_an_answer_in_json_goes_on_streaming_beside_tools_with_no_tags():
    text = '{"name": "Ada", "age": 3'
    assert parser_in("over", form=MessageForm()).push(text, final=False).content == text


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 10**9])
@pytest.mark.parametrize("state", ["possible", "open"])
@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ("", " "),
        ("", "<tool_call>"),
        ("", '<tool_call>{"a": \\"'),
        ("<tool_call>", "\n"),
        ('<tool_call>{"arguments": {"a": "', '<tool_call>{\\"a\\": '),
        ("<tool_call><function=f><parameter=s>", "</parameter>a"),
        ("", '<tool_call>{"name": "f", "arguments": {}}</tool_call>'),
        ("", '[CALLS][{"name": "f", "arguments": {}}, {'),
    ],
)
def test_time_grows_in_step_with_the_text(start, repeated, state, size):
    def seconds(length):
        text, started = start + repeated * (length // len(repeated)), time.process_time()
        form = MessageForm(CallForm("[CALLS][", ", ", "]")) if "[" in repeated else FORM_WITH_TAGS
        pushed(
            parser_in(state, form=form), [text[at : at + size] for at in range(0, len(text), size)]
        )
        return time.process_time() - started

    # The best of three, since a full garbage collection takes longer. A square would give 64.
    assert min(seconds(160_000) for _ in range(3)) < 20 * seconds(20_000) + 0.05


def test_a_structured_answer_may_quote_a_call():
    answer = json.dumps({"a": xml()})
    for pieces in cuts(answer):
        assert read_calls(pieces, only_at_start=True) == (answer, [])
    for pieces in cuts(f"{CALL}\n{CALL}"):
        assert read_calls(pieces, only_at_start=True) == ("", [("f", '{"a": 1}')] * 2)


def published_template(name):
    if not PUBLISHED.exists():
        pytest.skip("Qwen's published templates are not beside this checkout")
    if (path := PUBLISHED / name / "chat_template.jinja").exists():
        return path.read_text()
    path = min(
        (PUBLISHED / name).glob("*[eg].json"), key=lambda p: "chat_template" not in p.read_text()
    )
    return json.loads(path.read_text())["chat_template"]


@pytest.mark.parametrize(
    ("name", "calls", "reasons"),
    [
        ("qwen2", True, False),
        ("qwen3", True, True),
        ("qwen3_5", True, True),
        ("qwen3_vl", True, False),
        ("qwen2_5_vl", False, False),
    ],
)
def test_what_a_published_template_writes_is_read_back(name, calls, reasons):
    source = published_template(name)
    dialect = TemplateTraits(source, Tokenizer(models.BPE()))
    assert (dialect.lists_tools, bool(dialect.form.calls), dialect.reasons) == (
        calls,
        calls,
        reasons,
    )
    if not calls:
        return
    arguments = {"s": "7", "o": None, "flag": True, "list": [1, {"é": "a\nb"}]}
    call = {"function": {"name": "f", "arguments": arguments}}
    answer = {"content": "Sure.", "reasoning_content": "Hm.", "tool_calls": [call, call]}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", **answer}]
    rendered = ChatTemplate(source, {}).render(messages, {"add_generation_prompt": False})
    written = rendered.rpartition("assistant\n")[2].removesuffix("<|im_end|>\n")
    reasoning, text, pieces = parser_in("possible", form=dialect.form).push(written, final=True)
    found = [(piece.name, piece.arguments) for piece in pieces]
    assert (reasoning, text) == ("Hm." if reasons else "", "Sure.")
    assert [(name, json.loads(each)) for name, each in found] == [("f", arguments)] * 2
