"""A checkpoint's `response_template` gives what it gives in transformers."""

import json
import time

import pytest
from transformers.utils.chat_parsing import parse_response

from aotpack.runtime.outputs.message_parser import whole_calls
from aotpack.runtime.outputs.response_template.fields import ResponseTemplate
from aotpack.runtime.outputs.response_template.parser import ResponseParser
from support.call_templates import TEMPLATES, traits_of

SCHEMA = {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
HEAD = {"open_pattern": r"\s*<call (?P<name>\w+)>", "close": "</call>", "transform": NAMED}
PAIR = r"<(?P<key>\w+)(?: (?P<kind>raw))?>(?P<value>.*?)</>"
THINKING = {"open": ["<t>", "<t>>"], "close_pattern": r"</t>\s*"}


def template(calls, thinking=THINKING, content=None):
    content = content or {"close_pattern": r"\s*<end>|$"}
    fields = {"thinking": thinking, "tool_calls": {"repeats": True} | calls, "content": content}
    return {"start_anchor": "<bot>", "fields": fields}


def pairs(**options):
    return HEAD | {"content": "xml-inline", "content_args": {"tag_pattern": PAIR, **options}}


def read(spec, prompt, pieces, schemas=None):
    schemas = {"f": SCHEMA} if schemas is None else schemas
    parser = ResponseParser(ResponseTemplate(spec), prompt, schemas, endings=["<end>"])
    deltas = [parser.push(piece, at == len(pieces) - 1) for at, piece in enumerate(pieces)]
    calls = whole_calls([piece for delta in deltas for piece in delta.calls])
    reasoning, content = ("".join(delta[part] for delta in deltas) for part in (0, 1))
    return reasoning, content, [{"name": name, "arguments": json.loads(a)} for name, a in calls]


JSON = template(HEAD | {"content": "json"})
LOOSE = {"unquoted_keys": True, "string_delims": [["«", "»"]]}
BY_KIND = {"group": "kind", "parsers": {"raw": {"name": "text", "args": {"strip": False}}}}
LIST = {"open": "<calls>", "close": "</calls>", "repeats": False, "transform_each": True}
LIST["transform"] = {"function": {"name": "{name}", "arguments": "{arguments}"}}
UNOPENED = {"open_pattern": r"(?=.*?</t>)", "close": "</t>"}


@pytest.mark.parametrize(
    ("spec", "prompt", "text"),
    [
        (
            JSON,
            "<bot>",
            '<t>> a < b </t> So \n so. <call f>{"n": "7"}</call>\n<call f>{}</call><end>',
        ),
        (JSON, "<bot><t>old</t>Old.<end> <call f>{}</call> <bot><t>\n", "Hm.</t>Yes.\n<end>"),
        (JSON, "<bot>", '<call f>{"s": "7"}'),
        (template(HEAD | {"content": "json"}, UNOPENED), "<bot>", "Hm.</t>Yes.<end>"),
        (
            template(HEAD | {"content": "json", "content_args": LOOSE}),
            "<bot>",
            '<call f>{s:«a, b: "c"\n»,x:[{y:null}],"z": ",k:"}</call>',
        ),
        (template(pairs()), "<bot>", "<call f><n>7</><s>7</><x>7</></call>"),
        (template(pairs(merge_duplicates=True)), "<bot>", "<call f><x>a</><x>b</><n>1</></call>"),
        (
            template(pairs(value_parser={"name": "json"}, value_parser_by=BY_KIND)),
            "<bot>",
            "<call f><n raw> 7</><x>[1]</></call>",
        ),
        (template(HEAD | {"content": "kv-lines"}), "<bot>", "<call f>n: 7\n\ns: a:b\nc</call>"),
        (
            template(LIST | {"content": "python-call-list"}),
            "<bot>",
            """<calls>[f(n=-7, s='a)\\n', x={"k": [True, null]}), a.b-c()]</calls>""",
        ),
        (
            template(
                HEAD, THINKING | {"repeats": True, "join": "|"}, {"open": "<a>", "close": "<end>"}
            ),
            "<bot>",
            "<t>a</t>lost<t>b</t><a> c <end>",
        ),
    ],
)
def test_it_agrees_with_transformers_however_the_text_is_split(spec, prompt, text):
    theirs = parse_response(text, spec, prefix=prompt, tools=TOOLS)
    calls = [call["function"] for call in theirs.get("tool_calls", [])]
    expected = theirs.get("thinking", ""), theirs.get("content", ""), calls
    assert any(expected)
    for pieces in ([*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))):
        assert read(spec, prompt, pieces) == expected, pieces


def test_a_call_that_cannot_be_read_or_was_not_asked_for_is_text():
    broken, good = "<call f>{oops}</call>", "<call f>{}</call>"
    assert read(JSON, "<bot>", [broken + "<end>"]) == ("", broken, [])
    assert read(JSON, "<bot>", [good], schemas={}) == ("", good, [])


def test_what_the_prompt_wrote_is_not_sent_back():
    assert read(JSON, "<bot><t>a</t><call f>{}</call>It is", [" so."]) == ("", " so.", [])
    assert read(JSON, "a user's <t>, and no anchor", ["Yes."]) == ("", "Yes.", [])


def test_text_streams_before_its_field_ends():
    parser = ResponseParser(ResponseTemplate(JSON), "<bot>", {})
    assert parser.push("<t>So far </", final=False).reasoning == "So far"


@pytest.mark.slow
@pytest.mark.parametrize("opening", [r"(?=.*?</t>)", r"(a|aa)+b"])
def test_a_slow_pattern_has_a_limit_and_loses_no_text(opening):
    spec, text = template(HEAD, {"open_pattern": opening}), "a" * 100_000
    started = time.process_time()
    assert read(spec, "<bot>", [text[at : at + 4] for at in range(0, len(text), 4)])[1] == text
    assert time.process_time() - started < 30


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ([], "not an object"),
        (JSON | {"version": 2}, "version 2"),
        ({"fields": JSON["fields"]}, "no start_anchor"),
        (template(HEAD | {"opens": "a"}), "unknown key opens"),
        (template(HEAD | {"content": "yaml"}), "'yaml' is not one of"),
        (template(HEAD | {"content": "xml-inline"}), "tag_pattern"),
        (template({"open_pattern": "("}), "not a regex"),
        (template({}), "more than one field"),
    ],
)
def test_a_bad_one_is_logged_and_the_chat_template_is_used(spec, cause, caplog):
    traits = traits_of(TEMPLATES["mistral"], spec)
    assert traits.response_template is None and traits.lists_tools
    assert cause in caplog.text
