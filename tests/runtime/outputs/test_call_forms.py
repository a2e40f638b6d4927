"""What a template writes for a message is parsed back into that message, in each form of call."""

import json
import random
from functools import cache

import pytest

from aotpack.runtime.engine.grammars.compiler import GrammarCompiler
from aotpack.runtime.engine.grammars.sources import grammar_spec
from aotpack.runtime.inputs.chat_plan import ChatPlan
from aotpack.runtime.inputs.chat_template import ChatTemplate
from aotpack.runtime.inputs.sample_turns import calling
from aotpack.runtime.outputs.message_form import ReasoningMarks
from aotpack.runtime.outputs.message_parser import MessageParser, whole_calls
from aotpack.runtime.params.structured_outputs import StructuredOutputsParams
from support.call_templates import END, TEMPLATES, traits_of

REASON = set(TEMPLATES) - {"llama", "mistral_list", "mistral_ids", "wrapped", "python"}
CALL_ONCE = {"llama", "channels"}
BITS = [*"{}[]()<>\"'\\,:=\n\t é😀", "7", "true", "None", "word", "</a>", '{"name": "f"}', "```"]
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
TYPES |= {dict: "object", type(None): "null"}
QUESTION = {"role": "user", "content": "Hi"}


@cache
def traits_for(form, special=True):
    return traits_of(TEMPLATES[form], special=special)


def random_value(rng, depth=2):
    makers = [
        lambda: "".join(rng.choices(BITS, k=rng.randrange(8))),
        lambda: rng.choice([True, False, None, 0, -12, 10**12, 0.5, -1e-7]),
        lambda: [random_value(rng, depth - 1) for _ in range(rng.randrange(3))],
        lambda: random_arguments(rng, depth - 1),
    ]
    return rng.choice(makers if depth else makers[:2])()


def random_arguments(rng, depth=2):
    keys = rng.sample(["city", "name", "arguments", "x_1", "größe"], rng.randrange(4))
    return {key: random_value(rng, depth) for key in keys}


def written(form, calls=(), content="", reasoning=""):
    """What the model would write: all after the prompt, and before its end token."""
    template, needs = ChatTemplate(TEMPLATES[form], {}), traits_for(form).needs
    turn = calling(calls) | {"content": content, "reasoning_content": reasoning}
    text = template.render([QUESTION, needs.adapt(turn)], {"add_generation_prompt": False})
    return text.removeprefix(template.render([QUESTION], {})).rpartition(END)[0]


def parsed(parser, pieces):
    deltas = [parser.push(piece, at == len(pieces) - 1) for at, piece in enumerate(pieces)]
    calls = whole_calls([piece for delta in deltas for piece in delta.calls])
    reasoning, content = ("".join(delta[part] for delta in deltas) for part in (0, 1))
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


def splits(text, rng, everywhere):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(1, 12)))
    yield from ([text], [*text, ""])
    yield [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    yield from ([text[:at], text[at:]] for at in range(len(text) + 1) if everywhere)


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 70), marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", TEMPLATES)
def test_a_rendered_call_is_parsed_back_however_it_is_split(form, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        names = rng.sample(["f", "get_weather", "files.read-all"], rng.randrange(3))
        calls = [(name, random_arguments(rng)) for name in names[: 1 if form in CALL_ONCE else 2]]
        reasoning = rng.choice(["", "Is 1 < 2?\n\n{Yes}"]) if form in REASON else ""
        content = "" if calls and form == "channels" else rng.choice(["", "Well, [a] <b> {c}."])
        schemas = {"unused": {}} | {
            name: {"properties": {key: {"type": TYPES[type(v)]} for key, v in arguments.items()}}
            for name, arguments in calls
        }
        text = written(form, calls, content, reasoning)
        for pieces in splits(text, rng, everywhere=seed == 0 or seed >= 10):
            found = parsed(MessageParser(traits_for(form).form, "possible", schemas), pieces)
            # As JSON, since True equals 1.
            assert json.dumps(found) == json.dumps((reasoning, content, calls)), (seed, pieces)


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
COMMENTARY = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}'


@pytest.mark.parametrize(
    ("form", "text", "reasoning", "content", "count"),
    [
        ("channels", ANALYSIS + COMMENTARY, "Hm.", "", 1),
        ("channels", ANALYSIS.replace("analysis", "commentary") + COMMENTARY, "", "Hm.", 1),
        ("channels", f"{ANALYSIS}<|channel|>fin", "Hm.", "", 0),
        ("channels", "<|channel|>final<|message|>Say to=functions.f", "", "Say to=functions.f", 0),
        ("mistral_list", '[TOOL_CALLS] [{"name":"f","arguments":{"a": 1}}]', "", "", 1),
        ("mistral_ids", '[TOOL_CALLS]f[ARGS]{"a": 1}', "", "", 1),
        ("gemma", "<|tool_call>call:f{ a: 1}", "", "", 1),
        (
            "gemma",
            "<|tool_call>call:f{a:}<tool_call|>",
            "",
            "<|tool_call>call:f{a:}<tool_call|>",
            0,
        ),
        ("python", "<|calls_start|>[f(a=1,\n)]<|calls_end|>", "", "", 1),
        ("glm", "Use <tool_call> tags.", "", "Use <tool_call> tags.", 0),
        ("python", "<|calls_start|>[f(a=id(1))]", "", "<|calls_start|>[f(a=id(1))]", 0),
    ],
)
def test_what_models_write_and_their_templates_do_not(form, text, reasoning, content, count):
    for pieces in splits(text, random.Random(0), everywhere=True):
        parser = MessageParser(traits_for(form).form, "possible", {"f": {}})
        assert parsed(parser, pieces) == (reasoning, content, [("f", {"a": 1})] * count)


@pytest.mark.parametrize(
    ("template", "marks"),
    [
        ("Reason in [THINK][/THINK]. {{ messages[0].content }}", ("[THINK]", "[/THINK]")),
        (
            "{{ messages[0].content }}{% if not enable_thinking %}<|c>thought\n<c|>{% endif %}",
            ("<|c>thought", "<c|>"),
        ),
        (
            "{% for m in messages %}{% for part in m.content.split('<c|>') %}"
            "{{ part.split('<|c>')[0] }}{% endfor %}{% endfor %}",
            ("<|c>", "<c|>"),
        ),
        ("{% for m in messages %}<a>{{ m.reasoning }}<b>{{ m.content }}{% endfor %}", None),
    ],
)
def test_reasoning_marks_of_a_template_that_writes_no_past_reasoning(template, marks):
    assert traits_of(template).form.reasoning == (marks and ReasoningMarks(*marks))


def tool(strict):
    parameters = {"properties": {"a": {"enum": [1]}}, "required": ["a"]}
    return {"function": {"name": "f", "parameters": parameters, "strict": strict}}


def grammar_of(traits, tools, choice="auto", answer=None):
    """Whether it takes a whole text."""
    plan = ChatPlan(traits, tools, choice, True, answer, begun="", skip_special_tokens=True)
    model = {"vocab_size": 0, "end_token_ids": list(traits.endings)}
    start = GrammarCompiler(traits.tokenizer, model, trusted=True).compile(plan.grammar).start

    def takes(text):
        matcher, ids = start.deep_copy(), traits.tokenizer.encode(text).ids
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    return takes


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("form", TEMPLATES)
def test_a_grammar_holds_a_call_to_its_schema_and_the_parser_reads_it(form, special):
    traits = traits_for(form, special)
    calls = traits.form.calls.with_json_arguments
    body = '{"name": "f", "arguments": {"a": 1}}'.replace("arguments", calls.arguments_key)
    if calls.syntax != "object":
        body = "f" + calls.after_name.replace("\0", "abcdefghi") + '{"a": 1}'
    if traits.form.calls.syntax == "json":  # so the model keeps its own form
        assert calls == traits.form.calls
    count = 1 if form in CALL_ONCE else 2
    text = calls.opening + (calls.between or "").join([body] * count) + calls.closing
    parser = MessageParser(traits.form, "possible", {"f": {}}, is_constrained=True)
    assert parsed(parser, [text]) == ("", "", [("f", {"a": 1})] * count)

    answer = written(form, content="No.")
    forced, free = grammar_of(traits, [tool(False)], "required"), grammar_of(traits, [tool(True)])
    assert forced(text) and not forced(text.replace(": 1", ": 2")) and not forced(answer)
    assert free(text) and not free(text.replace(": 1", ": 2")) and free(answer)


def test_a_grammar_leaves_room_for_channels():
    traits, final = traits_for("channels"), "<|channel|>final<|message|>"
    wanted = grammar_spec(StructuredOutputsParams(choice=["yes"]))
    takes = grammar_of(traits, [], answer=wanted)
    assert takes(f"{ANALYSIS}{final}yes") and takes(f"{final}yes")
    assert not takes(f"{ANALYSIS}{final}no")
    assert grammar_of(traits, [tool(True)])(ANALYSIS + COMMENTARY.replace("<|constrain|>", ""))
