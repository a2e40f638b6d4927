"""OpenAI's own client against a real process. The Python API gives the right answers."""

import json

import numpy as np
import openai
import pytest
import transformers

from aotpack.runtime import SamplingParams
from support.server import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

MESSAGES = [{"role": "user", "content": "Hello there"}]
GREEDY = SamplingParams(temperature=0, max_tokens=12)


def chat(server, extra=None, **fields):
    fields = {"messages": MESSAGES, "temperature": 0, "max_tokens": 12} | fields
    return server.client.chat.completions.create(model=server.model, extra_body=extra, **fields)


def complete(server, prompt, extra=None, **fields):
    fields = {"prompt": prompt, "temperature": 0, "max_tokens": 12} | fields
    return server.client.completions.create(model=server.model, extra_body=extra, **fields)


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def test_chat_equals_the_python_api(server, llm):
    (expected,) = llm.chat(MESSAGES, GREEDY)
    reply = chat(server, {"return_token_ids": True})
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (choice.token_ids, choice.finish_reason) == (expected.token_ids, "length")
    assert reply.prompt_token_ids == expected.prompt_token_ids
    assert (reply.object, reply.model) == ("chat.completion", server.model)
    prompt_tokens = len(expected.prompt_token_ids)
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt_tokens, 12)
    assert usage.total_tokens == prompt_tokens + 12


def test_a_stream_of_n_choices_equals_the_whole_reply(server):
    fields = {"n": 3, "temperature": 1, "seed": 5, "logprobs": True, "top_logprobs": 2}
    whole = chat(server, **fields)
    *chunks, last = chat(server, **fields, stream=True, stream_options={"include_usage": True})
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [p.finish_reason for p in parts if p.finish_reason] == [choice.finish_reason]
        assert [e for part in parts[1:] for e in part.logprobs.content] == choice.logprobs.content
    assert len({chunk.id for chunk in chunks}) == 1
    assert not any(chunk.usage for chunk in chunks)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_usage_can_come_with_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = complete(server, "Hello", max_tokens=4, stream=True, stream_options=options)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 4, 4]


def test_a_stream_is_server_sent_events(server):
    response = server.http.post("/v1/completions", json={"prompt": "Hi", "stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, nothing = response.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    assert {json.loads(e.removeprefix("data: "))["object"] for e in events} == {"text_completion"}


def test_characters_that_arrive_a_byte_at_a_time_are_whole(server):
    chunks = list(chat(server, {"cache_salt": "say:a🦜鬱"}, stream=True, logprobs=True))[1:]
    assert [c.choices[0].delta.content for c in chunks if c.choices[0].delta.content] == [*"a🦜鬱"]
    pieces = [bytes(chunk.choices[0].logprobs.content[0].bytes) for chunk in chunks]
    assert b"".join(pieces).decode() == "a🦜鬱<|im_end|>"


def test_chat_logprobs_are_the_models(server, llm):
    reply = chat(server, {"return_token_ids": True}, logprobs=True, top_logprobs=3)
    tokens = reply.choices[0].token_ids
    rows = log_softmax(llm.logits(reply.prompt_token_ids + tokens))[-13:-1]
    for entry, token, row in zip(reply.choices[0].logprobs.content, tokens, rows, strict=True):
        assert entry.logprob == pytest.approx(row[token], abs=1e-5)
        best = np.sort(row)[::-1][:3]
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(best, abs=1e-5)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt_even_when_it_is_cached(server, llm, max_tokens):
    text = "Some text that is long enough to fill a few blocks of the prefix cache."
    complete(server, text)
    fields = {"echo": True, "logprobs": 1, "max_tokens": max_tokens}
    (choice,) = complete(server, text, {"return_token_ids": True}, **fields).choices
    ids, logprobs = choice.prompt_token_ids + choice.token_ids, choice.logprobs
    rows = log_softmax(llm.logits(ids))[:-1]
    assert choice.text.startswith(text) and len(choice.token_ids) == max_tokens
    assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
    expected = rows[np.arange(len(rows)), ids[1:]]
    assert logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-5)
    best = [max(top.values()) for top in logprobs.top_logprobs[1:]]
    assert best == pytest.approx(rows.max(-1), abs=1e-5)
    for token, offset in list(zip(logprobs.tokens, logprobs.text_offset, strict=True))[:-2]:
        assert text[offset:].startswith(token)

    parts = [chunk.choices[0] for chunk in complete(server, text, stream=True, **fields)]
    assert "".join(part.text for part in parts) == choice.text
    assert [n for part in parts for n in part.logprobs.text_offset] == logprobs.text_offset


@pytest.mark.parametrize("prompt", ["one", [5, 6, 7], ["one", "two"], [[5, 6], [7]]])
def test_each_form_of_prompt(server, llm, prompt):
    expected = llm.generate(prompt, GREEDY)
    reply = complete(server, prompt, n=2)
    assert [(c.index, c.text) for c in reply.choices] == list(
        enumerate(result.text for result in expected for _ in range(2))
    )
    assert reply.usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in expected)


def test_sampling_fields_reach_the_sampler(server, llm):
    standard = {"temperature": 0.9, "top_p": 0.8, "seed": 3, "max_tokens": 40}
    standard |= {"presence_penalty": 0.5, "frequency_penalty": 0.5, "logit_bias": {70: 3}}
    vllms = {"top_k": 30, "min_p": 0.05, "repetition_penalty": 1.3, "return_token_ids": True}
    reply = complete(server, "Hello", vllms, **standard)
    del vllms["return_token_ids"]
    (expected,) = llm.generate("Hello", SamplingParams(**standard, **vllms))
    assert reply.choices[0].token_ids == expected.token_ids


def test_lengths(server):
    endless = {"ignore_eos": True}
    assert complete(server, "Hi", endless, max_tokens=None).usage.completion_tokens == 16
    assert chat(server, endless, max_tokens=None).usage.total_tokens == 512
    assert chat(server, endless, max_tokens=10**6).usage.total_tokens == 512
    assert chat(server, endless, max_completion_tokens=3).usage.completion_tokens == 3
    brief = endless | {"max_completion_tokens": 3}
    assert complete(server, "Hi", brief).usage.completion_tokens == 3


def test_stops(server):
    said = {"cache_salt": "say:abc END def"}
    (choice,) = complete(server, "Hi", said, stop="END").choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("abc ", "stop", "END")
    silent = {"cache_salt": "say:"}
    assert chat(server, silent).usage.completion_tokens == 1
    assert chat(server, silent | {"min_tokens": 5}).usage.completion_tokens > 5
    assert chat(server, silent | {"ignore_eos": True}).usage.completion_tokens == 12


def test_cached_tokens_follow_the_salt(server):
    def cached(salt):
        usage = complete(server, list(range(40)), {"cache_salt": salt}).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]


def test_parts_nulls_and_the_developer_role(server, llm):
    plain = [{"role": "system", "content": "Be brief"}, *MESSAGES]
    parts = [{"type": "text", "text": "Hello there"}]
    body = {
        "messages": [
            {"role": "developer", "content": "Be brief", "name": None},
            {"role": "user", "content": parts, "tool_calls": None},
        ],
        **dict.fromkeys(["model", "n", "stop", "stream", "tools", "tool_choice", "logit_bias"]),
        **{"temperature": 0, "max_tokens": 12, "user": "someone", "a_field_of_tomorrow": 1},
        **{"best_of": 1, "store": False, "response_format": {"type": "text"}},
    }
    reply = server.http.post("/v1/chat/completions", json=body).json()
    assert reply["choices"][0]["message"]["content"] == llm.chat(plain, GREEDY)[0].text


def test_tokenize_and_detokenize(server, llm):
    text = "a🦜 <|im_end|>"
    answer = server.http.post("/tokenize", json={"prompt": text}).json()
    assert answer["tokens"] == llm.generate(text, GREEDY)[0].prompt_token_ids
    assert (answer["count"], answer["max_model_len"]) == (len(answer["tokens"]), 512)
    assert server.http.post("/detokenize", json=answer).json() == {"prompt": text}
    answer = server.http.post("/tokenize", json={"messages": MESSAGES}).json()
    assert answer["tokens"] == llm.chat(MESSAGES, GREEDY)[0].prompt_token_ids


def test_a_template_that_writes_its_own_start_token(package, checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("llama"))
    expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert expected.count(tokenizer.bos_token_id) == 1
    with serving(package("llama")) as server:
        assert chat(server, {"return_token_ids": True}).prompt_token_ids == expected
        scored = complete(server, "a cat é", echo=True, logprobs=0, max_tokens=0).choices[0]
        assert "".join(scored.logprobs.tokens) == "<s> a cat bytes:\\xc3bytes:\\xa9"
        choice = chat(server, {"structured_outputs": {"choice": ["é 1", "é 2"]}}).choices[0]
        assert choice.message.content in ("é 1", "é 2")


def test_models(server):
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len) == (server.model, 512)
    assert server.client.models.retrieve(server.model) == model
    assert server.http.get("/v1/models/").json() == server.http.get("/v1/models").json()
    with pytest.raises(openai.NotFoundError) as raised:
        server.client.chat.completions.create(model="other", messages=MESSAGES)
    assert (raised.value.param, raised.value.code) == ("model", "model_not_found")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": "warm"}, "temperature"),
        ({"n": 129}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"stop": ["a", 1]}, "stop[1]"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "x"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": "x" * 600}]}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 10**6}]}, "messages"),
        ({"mm_processor_kwargs": {"max_pixels": 9}}, "mm_processor_kwargs"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"guided_json": {}}, "guided_json"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ],
)
def test_a_refusal_names_the_field(server, fields, param, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(server, fields, stream=stream)
    assert (raised.value.param, raised.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize("prompt", ["", [], [[]], [475], [-1], ["fine", "x" * 600], [1.5], [True]])
def test_a_bad_prompt_is_refused(server, prompt):
    with pytest.raises(openai.BadRequestError) as raised:
        complete(server, prompt)
    assert raised.value.param.startswith("prompt")


@pytest.mark.parametrize("special", [True, False])
def test_tokenize_takes_add_special_tokens_with_a_prompt(server, special):
    reply = server.http.post("/tokenize", json={"prompt": "hi", "add_special_tokens": special})
    assert reply.json() == server.http.post("/tokenize", json={"prompt": "hi"}).json()


@pytest.mark.parametrize("padding", [0, 100_000])
def test_a_body_with_a_byte_order_mark_reads_as_without_one(server, padding):
    def answer(encoding):
        content = ('{"prompt": "café"}' + " " * padding).encode(encoding)
        headers = {"Content-Type": "application/json"}
        return server.http.post("/tokenize", content=content, headers=headers).raise_for_status()

    assert answer("utf-8-sig").json() == answer("utf-8").json()


@pytest.mark.parametrize("length", [600, 10**6])
def test_a_prompt_that_is_too_long_has_the_code_and_the_words_that_clients_match(server, length):
    for ask in (
        lambda: complete(server, "x" * length),
        lambda: chat(server, {"messages": [{"role": "user", "content": "x" * length}]}),
    ):
        with pytest.raises(openai.BadRequestError) as raised:
            ask()
        assert raised.value.code == "context_length_exceeded"
        assert "This model's maximum context length is 512 tokens" in raised.value.message


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"stop": "a" * 257}, "at most 256"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools: Field required"),
        ({"tool_choice": "any"}, "'none', 'auto' or 'required'"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template is not supported"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
    ],
)
def test_a_refusal_states_the_rule_that_was_broken(server, fields, words):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(server, fields)
    assert words in raised.value.body["message"]
