"""Tools, reasoning and `chat_template` in the Python API, with a model that the test directs."""

import asyncio
import json
import shutil

import pytest

from aotpack.builder import build
from aotpack.runtime import LLM, AsyncLLM, OptionError, RequestError, SamplingParams
from aotpack.runtime import StructuredOutputsParams as Structured
from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.model_runner import ModelRunner
from aotpack.runtime.package import Package
from support import puppet
from support.call_templates import TEMPLATES, with_special_tags

MESSAGES = [{"role": "user", "content": "Weather?"}]
PLACE = {"properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PLACE}}]
CALLED = {"name": "weather", "arguments": {"city": "Oslo"}}
SHORT = SamplingParams(max_tokens=200, seed=1)


@pytest.fixture(autouse=True)
def directed(monkeypatch):
    for owner, name in (
        (Generation, "__init__"),
        (Generation, "prepare_draw"),
        (ModelRunner, "_forward"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that it is put back
    puppet._take_directions()


@pytest.fixture
def model_of(tiny_package, monkeypatch):
    """The package with one form's template, whose tags are special tokens."""

    def open_(form):
        def text(package, member, read=Package.text):
            if member != "tokenizer.json":
                return read(package, member)
            return with_special_tags(read(package, member), TEMPLATES[form]).to_str()

        monkeypatch.setattr(Package, "text", text)
        return LLM(tiny_package, threads=1, chat_template=TEMPLATES[form])

    return open_


def ask(llm, say, params=SHORT, messages=MESSAGES, **keywords):
    return llm.chat(messages, params, cache_salt=f"say:{say}", **keywords)[0]


def parts(result):
    return result.reasoning, result.content, [call["function"] for call in result.tool_calls]


SAID = {
    "mistral": '[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo"}',
    "gemma": "<|channel>thought\nHm.<channel|>"
    '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>',
    "channels": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
    'to=functions.weather json<|message|>{"city": "Oslo"}',
}


@pytest.mark.parametrize("form", SAID)
def test_marks_that_are_special_tokens_are_read(model_of, form):
    with model_of(form) as llm:
        result = ask(llm, SAID[form], tools=TOOLS)
        assert parts(result) == ("Hm.", "", [CALLED])
        assert "Hm." in result.text and not {"<", "["} & set(result.text)
        named = {"type": "function", "function": {"name": "weather"}}
        wrong = SAID[form].replace("Oslo", "Bern")
        assert parts(ask(llm, wrong, tools=TOOLS, tool_choice=named)) == ("Hm.", "", [CALLED])


@pytest.mark.parametrize("form", TEMPLATES)
def test_each_template_takes_past_calls_and_their_results(model_of, form):
    calls = [
        {
            "id": f"call_{city}_0123456789",
            "function": {"name": "weather", "arguments": {"at": city}},
        }
        for city in ("Lima", "Pune")
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": text}
        for call, text in zip(calls, ("Fog", "Sun"), strict=True)
    ]
    messages = [*MESSAGES, {"role": "assistant", "tool_calls": calls}, *results]
    with model_of(form) as llm:
        ids = ask(
            llm, "", messages=messages, tools=[{"function": {"name": "clock"}}]
        ).prompt_token_ids
        prompt = llm._frontend.prompts.tokenizer.decode(ids)
    order = "Lima Fog Pune Sun" if form in ("llama", "channels") else "Lima Pune Fog Sun"
    assert sorted(order.split(), key=prompt.index) == order.split()
    assert "clock" in prompt


def test_without_tools_the_text_is_whole_and_a_call_is_text(tiny_package):
    said = '<think>Hm.</think><tool_call>{"name": "weather"}</tool_call>'
    with LLM(tiny_package, threads=1, chat_template=TEMPLATES["qwen_json"]) as llm:
        result = ask(llm, said)
        assert (result.text, *parts(result)) == (said, "Hm.", said.partition("</think>")[2], [])
        choice = SamplingParams(structured_outputs=Structured(choice=["yes"]))
        assert parts(ask(llm, said, choice)) == ("", "yes", [])
        cut = ask(llm, '<tool_call>{"name": "weather", "arguments": {"city": ', tools=TOOLS)
        assert not cut.tool_calls and cut.text.endswith('"city": ')


def test_async_chat_takes_tools_and_a_batch(tiny_package):
    async def run():
        async with AsyncLLM(tiny_package, threads=1) as llm:
            params, say = SamplingParams(n=2), f"say:{json.dumps(CALLED)}"
            return await llm.chat([MESSAGES] * 2, params, tools=TOOLS, cache_salt=say)

    outputs = [output for result in asyncio.run(run()) for output in result.outputs]
    assert [parts(output) for output in outputs] == [("", "", [CALLED])] * 4
    assert len({output.tool_calls[0]["id"] for output in outputs}) == 4


def test_bad_tools_name_their_field(tiny_package):
    def one(**function):
        return {"tools": [{"function": {"name": "f", **function}}]}

    def history(calls):
        return one() | {"messages": [*MESSAGES, {"role": "assistant", "tool_calls": calls}]}

    with LLM(tiny_package, threads=1) as llm:
        for keywords, field in (
            ({"tools": TOOLS[0]}, "tools"),
            ({"tools": TOOLS * 2}, "tools"),
            ({"tools": [len]}, "tools[0]"),
            (one(name="a b"), "tools[0].function.name"),
            (one(parameters="{}"), "tools[0].function.parameters"),
            (one(parameters={"enum": {1}}), "tools[0]"),
            (one() | {"tool_choice": "any"}, "tool_choice"),
            (one() | {"tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
            (one() | {"parallel_tool_calls": "no"}, "parallel_tool_calls"),
            ({"tool_choice": "required"}, "tool_choice"),
            (history("f"), "messages[1].tool_calls"),
            (
                history([{"function": {"name": "f", "arguments": "[1]"}}]),
                "messages[1].tool_calls[0].function.arguments",
            ),
        ):
            with pytest.raises(RequestError) as raised:
                ask(llm, "", **keywords)
            assert raised.value.field == field


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("a\n{% for %}", "line 2"),
        ("{{ messages|nope }}", "nope"),
        ("template.jinja", "has no Jinja in it"),
        ("{{ " + "(" * 5000 + ")" * 5000 + " }}", "nested too deeply"),
        ("{{ a }}" * 200_000, "at most"),
    ],
    ids=["syntax", "filter", "path", "deep", "long"],
)
def test_a_bad_chat_template_is_refused_at_the_start(tiny_package, template, cause):
    with pytest.raises(OptionError, match=cause):
        LLM(tiny_package, chat_template=template)


@pytest.mark.slow
def test_a_checkpoints_response_template_travels_in_its_package(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATES["qwen_json"])
    function = {"name": "{name}", "arguments": "{content}"}
    calls = {"open_pattern": r"CALL (?P<name>\w+)\n", "close": "!<|im_end|>", "content": "kv-lines"}
    fields = {
        "thinking": {"open": "(", "close": ")"},
        "tool_calls": calls | {"transform": {"function": function}},
        "content": {},
    }
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["response_template"] = {"start_anchor": "assistant\n", "fields": fields}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    path = build(str(folder), weights="f32", output=tmp_path / "model.pkg", verify=False)
    said = "(Hm.) So. CALL weather\ncity: Oslo!"
    with LLM(path, threads=1) as llm:
        assert parts(ask(llm, said, tools=TOOLS)) == ("Hm.", "So.", [CALLED])
        assert parts(ask(llm, "Plain.")) == ("", "Plain.", [])
        assert parts(ask(llm, said, tools=TOOLS, tool_choice="required"))[2][0] == CALLED
    with LLM(path, threads=1, chat_template=TEMPLATES["mistral"]) as llm:
        assert parts(ask(llm, said, tools=TOOLS)) == ("", said, [])
