"""Structured output, tools and reasoning, through OpenAI's client."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import transformers

from aotpack.runtime import SamplingParams
from support import puppet
from support.call_templates import TEMPLATES
from support.server import serving

MESSAGES = [{"role": "user", "content": "Weather?"}]
PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "days": {"enum": [1, 2]}},
    "required": ["city", "days"],
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PLACE}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]
JSON_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "7", "days": 2}}\n</tool_call>'
XML_CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\n7\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
CALLED = ("weather", {"city": "7", "days": 2})


@pytest.fixture(scope="module")
def xml_server(tiny_package):
    with serving(tiny_package, "--threads", 1, command=puppet.command("xml")) as server:
        yield server


@pytest.fixture(params=["server", "json_server", "xml_server"])
def any_server(request):
    return request.getfixturevalue(request.param)


def ask(server, say=None, extra=None, **fields):
    """The reply's choice, once the client's own joining of a stream has given the same."""
    extra = (extra or {}) | ({} if say is None else {"cache_salt": f"say:{say}"})
    fields = {"model": server.model, "messages": MESSAGES, "seed": 1, "extra_body": extra} | fields
    (whole,) = server.client.chat.completions.create(**fields).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**fields, stream=True):
        state.handle_chunk(chunk)
    assert summary(state.current_completion_snapshot.choices[0]) == summary(whole)
    return whole


def summary(choice):
    reasoning = getattr(choice.message, "reasoning", None)
    return reasoning, choice.message.content or "", calls(choice), choice.finish_reason


def calls(choice):
    made = choice.message.tool_calls or []
    assert len({call.id for call in made}) == len(made)
    return [(call.function.name, json.loads(call.function.arguments)) for call in made]


def prompt_of(server, **body):
    tokens = server.http.post("/tokenize", json=body).raise_for_status().json()
    return server.http.post("/detokenize", json=tokens).json()["prompt"]


def test_the_clients_parse_gives_a_model(server):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        legs: int = pydantic.Field(ge=0, le=4)

    reply = server.client.chat.completions.parse(
        model=server.model, messages=MESSAGES, response_format=Pet, n=3, seed=1
    )
    assert [type(choice.message.parsed) for choice in reply.choices] == [Pet] * 3


def test_json_object(server):
    choice = ask(server, '{"a": [1]} and more', response_format={"type": "json_object"})
    assert (choice.message.content, choice.finish_reason) == ('{"a": [1]}', "stop")


def test_a_completion_takes_a_grammar_too(server):
    body = {"prompt": ["a", "b"], "structured_outputs": {"regex": r"\d{3}"}}
    choices = server.http.post("/v1/completions", json=body).json()["choices"]
    assert [len(c["text"]) for c in choices if c["text"].isdigit()] == [3, 3]


def test_a_named_tool_is_called_on_any_model(any_server):
    named = {"type": "function", "function": {"name": "weather"}}
    choice = ask(any_server, "No.", tools=TOOLS, tool_choice=named)
    ((name, arguments),) = calls(choice)
    assert (name, choice.finish_reason, choice.message.content) == ("weather", "tool_calls", None)
    jsonschema.validate(arguments, PLACE | {"additionalProperties": False})


def test_a_required_tool_is_called_on_any_model(any_server):
    choice = ask(
        any_server, "No.", tools=[CLOCK], tool_choice="required", parallel_tool_calls=False
    )
    assert calls(choice) == [("clock", {})]


def test_required_allows_several_calls(server, json_server):
    bare = JSON_CALL.split("\n")[1]
    for each, call in ((server, bare), (json_server, JSON_CALL)):
        tools = [{"type": "function", "function": {"name": "weather", "parameters": PLACE}}]
        choice = ask(each, f"{call}\n{call}", tools=tools, tool_choice="required")
        assert calls(choice) == [CALLED] * 2


@pytest.mark.parametrize(("name", "call"), [("json_server", JSON_CALL), ("xml_server", XML_CALL)])
def test_auto_reads_the_templates_form(request, name, call):
    server = request.getfixturevalue(name)
    said = f"<think>\nHm.\n</think>\n\nOne moment.\n{call}\n{call}"
    assert summary(ask(server, said, tools=TOOLS)) == (
        ("Hm.", "One moment.", [CALLED] * 2, "tool_calls")
    )
    assert calls(ask(server, said, tools=TOOLS, parallel_tool_calls=False)) == [CALLED]
    assert summary(ask(server, "It is 1 < 2.", tools=TOOLS)) == (None, "It is 1 < 2.", [], "stop")
    assert summary(ask(server, call, tools=TOOLS, tool_choice="none")) == (None, call, [], "stop")


@pytest.mark.parametrize("name", ["json_server", "xml_server"])
def test_a_strict_tool_is_held_to_its_schema_under_auto(request, name):
    server = request.getfixturevalue(name)
    tools = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}]
    wrong = JSON_CALL.replace('"days": 2', '"days": 9')
    choice = ask(server, f"Well. {wrong}", tools=tools)
    assert choice.message.content == "Well."
    jsonschema.validate(calls(choice)[0][1], PLACE)
    assert summary(ask(server, "No need.", tools=tools)) == (None, "No need.", [], "stop")


def test_tools_beside_a_response_format(json_server):
    fields = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    assert calls(ask(json_server, JSON_CALL, **fields)) == [CALLED]
    assert summary(ask(json_server, '{"a": 1}', **fields)) == (None, '{"a": 1}', [], "stop")


def test_auto_uses_the_plain_prompt_when_the_template_knows_no_tools(server):
    bare = JSON_CALL.split("\n")[1]
    assert 'To call one, write {"name"' in prompt_of(server, messages=MESSAGES, tools=TOOLS)
    assert summary(ask(server, f"So. {bare}", tools=TOOLS)) == (None, "So.", [CALLED], "tool_calls")
    assert summary(ask(server, '{"a": 1}', tools=TOOLS)) == (None, '{"a": 1}', [], "stop")

    strict = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}]
    wrong = bare.replace('"days": 2', '"days": 9')
    jsonschema.validate(calls(ask(server, f"So. {wrong}", tools=strict))[0][1], PLACE)
    assert summary(ask(server, '{"name": "Ada"}', tools=strict))[1:3] == ('{"name": "Ada"}', [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "said"),
    [
        ("mistral", '[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{"city": "7", "days": 2}'),
        (
            "channels",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.weather json<|message|>{"city": "7", "days": 2}',
        ),
    ],
)
def test_a_round_trip_in_the_form_of_a_given_template(tiny_package, tmp_path, form, said):
    (path := tmp_path / "template.jinja").write_text(TEMPLATES[form])
    flags = ("--threads", 1, "--chat-template", path)
    with serving(tiny_package, *flags, command=puppet.command()) as server:
        choice = ask(server, said, tools=TOOLS)
        assert summary(choice) == ("Hm.", "", [CALLED], "tool_calls")
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Fog"}
        messages = [*MESSAGES, choice.message.model_dump(), result]
        prompt = prompt_of(server, messages=messages, tools=TOOLS)
        assert prompt.index("Hm.") < prompt.index('{"city": "7", "days": 2}') < prompt.index("Fog")


def test_python_renders_what_the_server_does(server, llm):
    call = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    start = [{"role": "developer", "content": "Be brief"}, *MESSAGES]
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Rain"}]
    for messages, tools in ((MESSAGES, None), (start, []), (start + history, TOOLS)):
        served = server.http.post("/tokenize", json={"messages": messages, "tools": tools}).json()
        (result,) = llm.chat(messages, SamplingParams(max_tokens=1), tools=tools)
        assert result.prompt_token_ids == served["tokens"]


def test_without_tools_python_renders_a_developer_as_transformers_does(llm, checkpoint):
    messages = [{"role": "developer", "content": "Be brief"}, *MESSAGES]
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("qwen3"))
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert llm.chat(messages, SamplingParams(max_tokens=1))[0].prompt_token_ids == expected


def test_a_call_and_its_result_go_back_into_the_prompt(server, xml_server):
    message = ask(xml_server, f"<think>Hm.</think>{XML_CALL}", tools=TOOLS).message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}
    body = {"messages": [*MESSAGES, message.model_dump(), result], "tools": TOOLS}
    prompt = prompt_of(xml_server, **body)
    assert "system\nweather clock" in prompt
    assert "<think>Hm.</think><tool_call><function=weather><parameter=city>7<" in prompt

    prompt = prompt_of(server, **body)  # whose template knows nothing of tools
    assert '{"name": "clock"}' in prompt
    assert 'assistant\n{"name": "weather", "arguments": {"city": "7", "days": 2}}' in prompt
    assert "user\nThe functions returned:\nRain" in prompt

    message.tool_calls[0].function.arguments = "{oops"
    with pytest.raises(openai.BadRequestError) as raised:
        ask(xml_server, messages=[*MESSAGES, message.model_dump(), result])
    assert raised.value.param == "messages[1].tool_calls[0].function.arguments"


def test_reasoning_has_its_own_field(json_server, server):
    said = "<think>\nSo.\n</think>\n\nYes."
    message = ask(json_server, said).message
    assert (message.reasoning, message.reasoning_content, message.content) == ("So.", "So.", "Yes.")
    assert summary(ask(json_server, said, {"include_reasoning": False}))[:2] == (None, "Yes.")
    assert summary(ask(json_server, said, reasoning_effort="none"))[:2] == (None, said)
    assert summary(ask(server, said))[:2] == (None, said)

    opened = {"chat_template_kwargs": {"enable_thinking": True}}
    assert summary(ask(json_server, "So.</think>Yes.", opened))[:2] == ("So.", "Yes.")
    assert summary(ask(json_server, "1234", opened, max_tokens=2)) == ("12", "", [], "length")


def test_a_grammar_waits_for_the_reasoning_to_end(json_server):
    wanted = {"structured_outputs": {"choice": ["yes"]}}
    opened = wanted | {"chat_template_kwargs": {"enable_thinking": True}}
    for said, extra, reasoning in (
        ("<think>So.</think>no", wanted, "So."),
        ("no", wanted, None),
        ("So.</think>no", opened, "So."),
    ):
        assert summary(ask(json_server, said, extra)) == (reasoning, "yes", [], "stop")


@pytest.mark.parametrize(("name", "call"), [("json_server", JSON_CALL), ("xml_server", XML_CALL)])
def test_a_call_is_made_whatever_the_state_of_the_reasoning(request, name, call):
    server = request.getfixturevalue(name)
    opened = {"chat_template_kwargs": {"enable_thinking": True}}
    for said, extra, content in (
        (f"<think>\nHm.\n{call}", {}, ""),
        (f"Hm.\n{call}", opened, ""),
        (f"Hm.\n{call}\n</think>\n\nDone.", opened, "Done."),
        (f"Hm.\n{call}\n</think>\n\n{call}", opened, ""),
    ):
        choice = ask(server, said, extra, tools=TOOLS)
        assert summary(choice) == ("Hm.", content, [CALLED], "tool_calls")
    unasked = ask(server, f"Hm.\n{call}", opened, tools=TOOLS, tool_choice="none")
    assert summary(unasked) == (f"Hm.\n{call}", "", [], "stop")


def test_a_grammar_takes_hold_of_a_call_in_the_reasoning(json_server):
    opened = {"chat_template_kwargs": {"enable_thinking": True}}
    fields = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
    thought = "Use <tool_call> tags, in a <tool_call>\nblock."
    choice = ask(json_server, f"{thought}\n{JSON_CALL}", opened, **fields)
    assert summary(choice) == (thought, "", [CALLED], "tool_calls")
    wrong = JSON_CALL.replace('"days": 2', '"days": 9')
    for said in (f"Hm.\n{wrong}", f"Hm. {wrong}"):
        ((_, arguments),) = calls(ask(json_server, said, opened, **fields))
        jsonschema.validate(arguments, PLACE)


def test_allowed_tools_limits_what_is_called(json_server):
    def allowing(mode, *tools):
        subset = {"mode": mode, "tools": list(tools)}
        return {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": subset}}

    once = {"parallel_tool_calls": False}
    assert calls(ask(json_server, "No.", **allowing("required", CLOCK), **once)) == [("clock", {})]
    assert calls(ask(json_server, JSON_CALL, **allowing("auto", WEATHER))) == [CALLED]
    assert summary(ask(json_server, "No.", **allowing("auto", CLOCK))) == (None, "No.", [], "stop")
    other = '<tool_call>\n{"name": "cloth", "arguments": {}}\n</tool_call>'
    assert calls(ask(json_server, other, **allowing("auto", CLOCK), **once))[0][0] == "clock"
    with pytest.raises(openai.BadRequestError, match="names absent"):
        ask(json_server, **allowing("auto", {"function": {"name": "absent"}}))


@pytest.mark.parametrize(
    "arguments", [None, "", " ", {}, "{}", "null", "None", [], "[]", '""', '"{}"', "()"], ids=repr
)
def test_every_way_to_say_no_arguments_renders(json_server, arguments):
    call = {"id": "a", "function": {"name": "clock", "arguments": arguments}}
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": None}]
    prompt = prompt_of(json_server, messages=[*MESSAGES, *history])
    assert '{"name": "clock", "arguments": {}}' in prompt


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "refusal", "refusal": "I cannot."}]},
        {"content": None, "refusal": "I cannot."},
        {"content": [{"type": "output_text", "text": "I cannot."}]},
    ],
)
def test_a_past_refusal_renders_as_the_assistants_text(server, fields):
    prompt = prompt_of(server, messages=[*MESSAGES, {"role": "assistant"} | fields, *MESSAGES])
    assert "assistant\nI cannot.<|im_end|>" in prompt


def test_the_final_message_can_be_continued(json_server):
    asked = {"continue_final_message": True}
    messages = [*MESSAGES, {"role": "assistant", "content": "<think>It is"}]
    for fields in (asked, {"chat_template_kwargs": asked}):
        assert prompt_of(json_server, messages=messages, **fields).endswith("\n<think>It is")
        choice = ask(json_server, " so.</think>Yes.", fields, messages=messages)
        assert summary(choice)[:2] == (" so.", "Yes.")
