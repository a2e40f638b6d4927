"""/v1/responses, held to the types of OpenAI's client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support import puppet
from support.server import named_events, serving

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
CLOCK = {"type": "function", "name": "clock"}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_package):
    flags = ("--threads", 1, "--max-body-size", "256K")
    with serving(tiny_package, *flags, command=puppet.command("json")) as server:
        yield server


def post(server, **body):
    return server.http.post("/v1/responses", json=body)


def respond(server, say=None, **body):
    """The whole response, once its stream has been seen to build the same."""
    body = {"input": "Hi", "seed": 1} | body | ({} if say is None else {"cache_salt": f"say:{say}"})
    reply = post(server, **body)
    assert reply.status_code == 200, reply.text
    whole = Response.model_validate(reply.json())
    events = [EVENT.validate_python(e) for e in named_events(post(server, **body, stream=True))]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    streamed = events[-1].response
    assert summary(streamed) == summary(whole)
    assert [e.item for e in events if e.type == "response.output_item.done"] == streamed.output
    for index, (_, text) in enumerate(summary(streamed)):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert own[0].type == "response.output_item.added"
        assert "".join(getattr(event, "delta", "") for event in own) == text
    return whole


def summary(response):
    return [
        (item.name, item.arguments)
        if item.type == "function_call"
        else (item.type, item.content[0].text)
        for item in response.output
    ]


def assert_is_the_chat(server, messages, chat_fields=None, **body):
    chat = {"messages": messages, "max_tokens": 6} | GREEDY | (chat_fields or {})
    expected = server.http.post("/v1/chat/completions", json=chat).json()
    response = respond(server, max_output_tokens=6, **GREEDY, **body)
    assert response.output_text == expected["choices"][0]["message"]["content"]
    assert response.usage.input_tokens == expected["usage"]["prompt_tokens"]
    assert (response.usage.output_tokens, response.status) == (6, "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_history_of_items_is_the_same_prompt_as_its_chat(server):
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    thought = [{"type": "reasoning_text", "text": "Hm."}]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
        {"type": "reasoning", "summary": [], "content": thought},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        *({"type": "function_call", "call_id": id_, **call} for id_ in "ab"),
        *({"type": "function_call_output", "call_id": id_, "output": id_} for id_ in "ab"),
    ]
    calls = [{"id": id_, "function": call} for id_ in "ab"]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": id_, "content": id_} for id_ in "ab"),
    ]
    tools = {"tools": [{"function": {"name": "clock"}}]}
    assert_is_the_chat(
        server, messages, tools, input=items, instructions="Be brief.", tools=[CLOCK]
    )


def test_reasoning_text_and_calls_are_items_in_order(server):
    response = respond(server, f"<think>Hm, hm.</think>Wait.{CALL}\n{CALL}", tools=[WEATHER])
    called = ("weather", '{"city": "Oslo"}')
    assert summary(response) == [("reasoning", "Hm, hm."), ("message", "Wait."), called, called]
    assert len({item.id for item in response.output}) == 4
    assert response.output[2].call_id != response.output[3].call_id
    thought = server.http.post("/tokenize", json={"prompt": "Hm, hm."}).json()["count"]
    assert response.usage.output_tokens_details.reasoning_tokens == thought
    one = respond(server, f"{CALL}\n{CALL}", tools=[WEATHER], parallel_tool_calls=False)
    assert summary(one) == [called]


def test_an_empty_answer_is_still_a_message(server):
    assert summary(respond(server, "")) == [("message", "")]


def test_an_effort_reaches_the_template(server):
    response = respond(server, "Hm.</think>Yes.", reasoning={"effort": "low", "summary": "auto"})
    assert summary(response) == [("reasoning", "Hm."), ("message", "Yes.")]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [WEATHER]},
    ],
)
def test_a_chosen_tool_is_called(server, choice):
    fields = {"parallel_tool_calls": False, "reasoning": {"effort": "none"}}
    (call,) = respond(server, tools=[CLOCK, WEATHER], tool_choice=choice, **fields).output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})


def test_the_client_parses_structured_output(server):
    class Verdict(pydantic.BaseModel):
        answer: Literal["yes", "no"]

    fields = {"model": server.model, "input": "Hi", "reasoning": {"effort": "none"}}
    response = server.client.responses.parse(**fields, text_format=Verdict)
    assert response.output_parsed.answer in ("yes", "no")
    with server.client.responses.stream(**fields, text_format=Verdict) as stream:
        assert stream.get_final_response().output_parsed.answer in ("yes", "no")


def test_a_previous_response_brings_its_conversation_but_not_its_instructions(server):
    first = respond(server, "<think>Hm.</think>One.", input="A", instructions="Be brief.")
    body = {"input": "B", "previous_response_id": first.id, "cache_salt": "say:Two."}
    second_id = named_events(post(server, **body, stream=True))[-1]["response"]["id"]
    messages = [
        {"role": "user", "content": "A"},
        {"role": "assistant", "content": "One.", "reasoning": "Hm."},
        {"role": "user", "content": "B"},
    ]
    items = [messages[0], *({"id": item.id} for item in first.output), messages[2]]
    assert_is_the_chat(server, messages, input=items)

    server.client.responses.delete(first.id)
    messages += [{"role": "assistant", "content": "Two."}, {"role": "user", "content": "C"}]
    assert_is_the_chat(server, messages, input="C", previous_response_id=second_id)
    assert post(server, input=items).json()["error"]["param"] == "input[1].id"


def test_a_call_that_was_cut_short_does_not_spoil_the_conversation(server):
    whole = respond(server, CALL, tools=[WEATHER]).usage.output_tokens
    cut = respond(server, CALL, tools=[WEATHER], max_output_tokens=whole - 7)
    assert [(item.type, item.status) for item in cut.output] == [("function_call", "incomplete")]
    assert respond(server, "Sorry.", previous_response_id=cut.id).output_text == "Sorry."


def test_a_call_that_is_no_json_does_not_either(server):
    wrong = respond(server, CALL.replace('"city"', "'city'"), tools=[WEATHER])
    (call,) = wrong.output
    assert "'city'" in call.arguments
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "No JSON."}
    body = {"input": [result], "previous_response_id": wrong.id, "max_output_tokens": 2}
    assert post(server, **body).status_code == 200


def test_a_response_is_stored_until_it_is_deleted(server):
    responses = server.client.responses
    stored, unstored = respond(server, "A", metadata={"a": "b"}), respond(server, "A", store=False)
    assert responses.retrieve(stored.id).to_dict() == stored.to_dict()
    assert (stored.metadata, stored.store, unstored.store) == ({"a": "b"}, True, False)
    with pytest.raises(openai.BadRequestError, match="stream"):
        responses.retrieve(stored.id, stream=True)
    responses.delete(stored.id)
    for gone in (stored.id, unstored.id):
        for use in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError, match="not stored"):
                use(gone)
        error = post(server, input="Hi", previous_response_id=gone).json()["error"]
        assert error["code"] == "previous_response_not_found"


def test_the_server_forgets_the_oldest_when_its_store_is_full(server):
    unseen = {"tools": [CLOCK | {"description": "x" * 250_000}], "tool_choice": "none"}
    ids = [post(server, input="Hi", max_output_tokens=1, **unseen).json()["id"] for _ in range(5)]
    statuses = [server.http.get(f"/v1/responses/{id_}").status_code for id_ in ids]
    assert statuses == [404, 200, 200, 200, 200]


def test_stored_items_count_as_part_of_the_body(server):
    (item,) = respond(server, "A").output
    reply = post(server, input=[{"id": item.id}] * 2000)
    assert reply.status_code == 413 and "stored items" in reply.text


def image(url):
    return [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"tools": [CLOCK, {"type": "web_search"}]}, "tools[1]", "'web_search' is not supported"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search' is not supported"),
        ({"input": [{"type": "mcp_call", "id": "a"}]}, "input[0]", "'mcp_call' is not supported"),
        ({"tools": [CLOCK | {"name": "a b"}]}, "tools[0].name", "tools[0].name: "),
        ({"tools": [CLOCK] * 129}, "tools", "at most 128"),
        ({"input": []}, "input", "input: "),
        ({"input": "a " * 40_000}, "input", "too long"),
        ({"input": [{"role": "user"}]}, "input[0].content", "required"),
        ({"input": image("data:,"), "instructions": "A"}, "input[0].content[0]", "input[0].con"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 7}}}}, "text.format", ""),
        ({"max_output_tokens": 0}, "max_output_tokens", "greater"),
        ({"top_p": 7}, "top_p", "from 0 to 1"),
        ({"include": ["message.output_text.logprobs"]}, "include", "not supported"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "a"}, "conversation", "not supported"),
        ({"truncation": "auto"}, "truncation", "not supported"),
        ({"n": 2}, "n", "not supported"),
    ],
)
def test_a_refusal_names_the_field_that_was_sent(server, body, param, words):
    reply = post(server, **{"input": "Hi"} | body)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert words in error["message"] and "response_format" not in error["message"]


def test_a_stream_that_fails_says_so_and_is_not_stored(server):
    *_, error, failed = named_events(post(server, input="Hi", cache_salt="nan", stream=True))
    assert "NaN" in EVENT.validate_python(error).message
    response = EVENT.validate_python(failed).response
    assert (response.status, response.error.code) == ("failed", "server_error")
    assert server.http.get(f"/v1/responses/{response.id}").status_code == 404
    fields = {"model": server.model, "input": "Hi", "extra_body": {"cache_salt": "nan"}}
    with pytest.raises(openai.APIError, match="NaN"):
        list(server.client.responses.create(**fields, stream=True))
    respond(server, "A")
