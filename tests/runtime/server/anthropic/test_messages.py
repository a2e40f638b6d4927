"""/v1/messages, held to the types of Anthropic's client."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from support.server import named_events

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
WEATHER = {"name": "weather", "input_schema": CITY}
CLOCK = {"name": "clock", "input_schema": {"type": "object"}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
CALLED = ("weather", {"city": "Oslo"})
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(scope="module")
def server(json_server):
    return json_server


@pytest.fixture(scope="module")
def client(server):
    http = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    with anthropic.Anthropic(
        base_url=server.url, api_key="unused", max_retries=0, http_client=http
    ) as client:
        yield client


def post(server, **body):
    return server.http.post("/v1/messages", json={"messages": HI, "max_tokens": 200} | body)


@pytest.fixture
def ask(server, client):
    def ask(say=None, **fields):
        """The whole message, once the client's own joining of a stream has given the same."""
        fields |= {"seed": 1} | ({} if say is None else {"cache_salt": f"say:{say}"})
        reply = post(server, **fields)
        assert reply.status_code == 200, reply.text
        whole = Message.model_validate(reply.json())
        required = {"model": server.model, "messages": HI, "max_tokens": 200}
        with client.messages.stream(**required, extra_body=fields) as stream:
            streamed = stream.get_final_message()
        for read in (summary, outcome):
            assert read(streamed) == read(whole)
        return whole

    return ask


def summary(message):
    return [
        (block.name, block.input)
        if block.type == "tool_use"
        else (block.type, getattr(block, block.type))
        for block in message.content
    ]


def outcome(message):
    usage = message.usage
    prompt = usage.input_tokens + usage.cache_read_input_tokens
    return message.stop_reason, message.stop_sequence, prompt, usage.output_tokens


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize("prefill", [False, True])
def test_a_history_of_blocks_is_the_same_prompt_as_its_chat(server, client, ask, prefill):
    use = {"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
    note = {"type": "document", "title": "Note", "source": {"type": "text", "data": "Cold."}}
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [text("Rain.")]},
        {"type": "tool_result", "tool_use_id": "b", "content": "Down.", "is_error": True},
    ]
    last = [{"role": "assistant", "content": "It is"}] if prefill else []
    turns = [
        {"role": "user", "content": [note]},
        {"role": "user", "content": "Weather?"},
        {
            "role": "assistant",
            "content": [thought, text("Wait."), *(use | {"id": i} for i in "ab")],
        },
        {"role": "user", "content": [*results, text("So?")]},
        *last,
    ]
    calls = [{"id": i, "function": {"name": "weather", "arguments": use["input"]}} for i in "ab"]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Note\nCold.\nWeather?"},
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Rain."},
        {"role": "tool", "tool_call_id": "b", "content": "Error:\nDown."},
        {"role": "user", "content": "So?"},
        *last,
    ]
    greedy = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    chat = {"messages": messages, "tools": [{"function": {"name": "clock"}}]} | greedy
    chat |= {"reasoning_effort": "none", "continue_final_message": prefill}
    expected = server.http.post("/v1/chat/completions", json=chat).json()
    prompt_tokens = expected["usage"]["prompt_tokens"]

    system = [text("Be brief.") | {"cache_control": {"type": "ephemeral"}}]
    fields = {"messages": turns, "system": system, "tools": [CLOCK]}
    message = ask(**fields, **greedy)
    assert summary(message) == [("text", expected["choices"][0]["message"]["content"])]
    assert outcome(message) == ("max_tokens", None, prompt_tokens, 6)
    assert message.usage.cache_read_input_tokens > 0
    assert client.messages.count_tokens(model=server.model, **fields).input_tokens == prompt_tokens


@pytest.mark.parametrize("choice", ["none", "any"])
def test_the_count_is_that_of_the_prompt(server, client, ask, choice):
    fields = {"messages": HI, "tools": [WEATHER], "tool_choice": {"type": choice}}
    counted = client.messages.count_tokens(model=server.model, **fields).input_tokens
    assert counted == outcome(ask(max_tokens=1, **fields))[2]


def test_thinking_text_and_calls_are_blocks_in_order(server, ask):
    said, fields = f"Hm.</think>Wait.{CALL}\n{CALL}", {"tools": [WEATHER], "thinking": THINKING}
    message = ask(said, **fields)
    assert summary(message) == [("thinking", "Hm."), ("text", "Wait."), CALLED, CALLED]
    assert message.stop_reason == "tool_use" and message.content[0].signature

    events = named_events(post(server, **fields, cache_salt=f"say:{said}", stream=True))
    kinds = [e.type for e in map(EVENT.validate_python, events) if e.type != "content_block_delta"]
    blocks = ["content_block_start", "content_block_stop"] * 4
    assert kinds == ["message_start", *blocks, "message_delta", "message_stop"]

    hidden = fields | {"thinking": {"type": "adaptive", "display": "omitted"}}
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert summary(ask(said, **hidden, tool_choice=one)) == [("text", "Wait."), CALLED]


def test_each_way_to_stop_has_its_reason(ask):
    assert summary(ask("")) == [("text", "")]
    assert ask("One, two.").stop_reason == "end_turn"
    stopped = ask("One, two.", stop_sequences=[", "])
    assert (summary(stopped), outcome(stopped)[:2]) == ([("text", "One")], ("stop_sequence", ", "))
    assert ask(max_tokens=9000, ignore_eos=True).stop_reason == "model_context_window_exceeded"


def test_a_chosen_tool_is_called(ask):
    message = ask(tools=[CLOCK, WEATHER], tool_choice={"type": "tool", "name": "weather"})
    assert summary(message) == [CALLED]


def test_a_call_that_was_cut_short_has_no_input(server, ask):
    room = ask(CALL, tools=[WEATHER]).usage.output_tokens - 7
    reply = post(server, tools=[WEATHER], cache_salt=f"say:{CALL}", max_tokens=room)
    message = Message.model_validate(reply.json())
    assert (summary(message), message.stop_reason) == ([("weather", {})], "max_tokens")


def test_an_answer_fits_its_schema(ask):
    message = ask(output_config={"format": {"type": "json_schema", "schema": CITY}})
    assert json.loads(message.content[0].text) == {"city": "Oslo"}


def said_by_user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}], "system": "A"}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"tools": [{"type": "web_search_20250305"}]}, "tools[0]: a tool of type 'web_search_2"),
        ({"tools": [CLOCK | {"name": "a b"}]}, "tools[0].name: "),
        ({"tools": [CLOCK], "tool_choice": {"type": "tool", "name": "b"}}, "tool_choice names b"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers is not supported"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences: "),
        ({"messages": [*HI, {"role": "assistant", "content": "It is "}]}, "end with a space"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        (said_by_user(text("a " * 40_000)), "prompt is too long"),
        (said_by_user({"text": "A"}), "messages[0].content[0] must be an object with a 'type'"),
        (said_by_user({"type": "search_result"}), "messages[0].content[0]: 'search_result' is not"),
        (
            said_by_user(text("A"), {"type": "image", "source": {"type": "url", "url": "data:,"}}),
            "messages[0].content[1] has type",
        ),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": 7}}}},
            "output_config.format",
        ),
    ],
)
def test_a_refusal_names_the_field_that_was_sent(server, body, words):
    reply = post(server, **body)
    error = ErrorResponse.model_validate(reply.json()).error
    assert (reply.status_code, error.type) == (400, "invalid_request_error")
    assert words in error.message


def test_a_failure_has_anthropics_shape_before_a_stream_and_in_it(server, client):
    fields = {"model": server.model, "messages": HI, "max_tokens": 9}
    with pytest.raises(anthropic.InternalServerError, match="NaN") as whole:
        client.messages.create(**fields, extra_body={"cache_salt": "nan"})
    stream = client.messages.create(**fields, extra_body={"cache_salt": "nan"}, stream=True)
    with pytest.raises(anthropic.APIStatusError, match="NaN") as streamed:
        list(stream)
    for raised in (whole, streamed):
        assert ErrorResponse.model_validate(raised.value.body).error.type == "api_error"
    assert client.messages.create(**fields).content
