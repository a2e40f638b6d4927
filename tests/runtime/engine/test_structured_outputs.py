"""A model with random weights knows no format, so all the order here is the grammar's."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from aotpack.runtime import LLM, RequestError, SamplingParams, StructuredOutputsParams
from aotpack.runtime.engine.grammars import constraint

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 3},
    },
    "required": ["name", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"type": "integer", "minimum": -5, "maximum": 40}},
}


@pytest.fixture(scope="module")
def llm(tiny_package):
    with LLM(tiny_package, threads=1) as llm:
        yield llm


def texts(llm, wanted, **fields):
    params = SamplingParams(
        structured_outputs=StructuredOutputsParams(**wanted), **({"n": 8, "seed": 0} | fields)
    )
    (result,) = llm.generate("Go", params)
    assert {output.finish_reason for output in result.outputs} == {"stop"}
    return [output.text for output in result.outputs]


@pytest.mark.parametrize("schema", [SCHEMA, json.dumps(SCHEMA)], ids=["object", "text"])
def test_a_schema(llm, schema):
    for text in texts(llm, {"json": schema}):
        jsonschema.validate(json.loads(text), SCHEMA)


def test_whitespace_is_bounded_or_fixed(llm):
    (space,) = llm.generate(" ", SamplingParams(max_tokens=1))[0].prompt_token_ids
    pair = {"json": {"const": {"a": [1, 2]}}}
    eager = {"logit_bias": {space: 100}, "n": 1}
    assert json.loads(texts(llm, pair, **eager)[0]) == {"a": [1, 2]}
    assert texts(llm, pair | {"disable_any_whitespace": True}, **eager) == ['{"a": [1, 2]}']
    (text,) = texts(llm, pair | {"whitespace_pattern": "[ ]?"}, **eager)
    assert " " in text and "  " not in text


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]+é"}, r"[0-9]{3}/[a-c]+é"),
        ({"choice": ["🦜", 'say "a"\\\n', "/x|y/"]}, r'🦜|say "a"\\\n|/x\|y/'),
        ({"choice": [f"n{i}" for i in range(3000)]}, r"n\d{1,4}"),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "SELECT " name\nname ::= [a-c] [0-9]'}, "SELECT [a-c][0-9]"),
    ],
)
@pytest.mark.parametrize("fields", [{}, {"temperature": 0}, {"top_k": 5, "top_p": 0.5}])
def test_each_kind(llm, wanted, pattern, fields):
    if "start" in wanted.get("grammar", "") or "regex" in wanted:
        fields = fields | {"frequency_penalty": 1}  # or a greedy model may repeat for ever
    for text in texts(llm, wanted, **fields):
        assert re.fullmatch(pattern, text)


def test_a_grammars_end_outranks_min_tokens_and_ignore_eos(llm):
    assert set(texts(llm, {"choice": ["a", "b"]}, min_tokens=9, ignore_eos=True)) <= {"a", "b"}
    assert set(texts(llm, {"choice": [""]}, min_tokens=9)) == {""}


def test_the_likeliest_allowed_token_is_chosen_and_logprobs_stay_raw(llm):
    digits = [llm.generate(d, SamplingParams(max_tokens=1))[0].prompt_token_ids[0] for d in "0123"]
    wanted = StructuredOutputsParams(regex="[0-3]")
    (result,) = llm.generate(
        "Go", SamplingParams(temperature=0, logprobs=475, structured_outputs=wanted)
    )
    (free,) = llm.generate("Go", SamplingParams(max_tokens=1, logprobs=475))
    raw = free.outputs[0].top_logprobs[0]
    assert result.token_ids == [max(digits, key=raw.get)]
    assert result.outputs[0].top_logprobs == [raw]


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ({}, "exactly one"),
        ({"choice": []}, "some strings"),
        ({"choice": "ab"}, "some strings"),
        ({"regex": 1}, "must be a string"),
        ({"json": {"a": object()}}, "not JSON"),
        ({"json": "{"}, "Expecting"),
        ({"json": "[" * 99_999}, "recursion|too deep"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "#"}}, "no text can match"),
        ({"json": {"$ref": "elsewhere.json"}}, "elsewhere.json"),
        ({"regex": "("}, "unclosed group"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"regex": "a" * 300_000}, "limit is 262144"),
        ({"grammar": "root ::= missing"}, "missing"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_grammar_fails_only_its_own_request(llm, wanted, words):
    with pytest.raises(RequestError, match=words) as raised:
        texts(llm, wanted)
    assert raised.value.field.startswith("structured_outputs")
    assert texts(llm, {"choice": ["well"]}, n=1) == ["well"]


def chain(length, body="{}", name="r"):
    rules = [f"{name}{i}:{body.format(f'{name}{i + 1}')}" for i in range(length)]
    return {"grammar": "\n".join([f"start: {name}0", *rules, f'{name}{length}: "a"'])}


LINKS = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(6000)} | {"6000": {"const": "a"}}


@pytest.mark.parametrize(
    "wanted",
    [
        chain(18_000),
        chain(18_000, name="R"),
        chain(3700, "(" * 28 + "{}" + ")" * 28),
        {"json": {"$ref": "#/$defs/0", "$defs": LINKS}},
    ],
    ids=["rules", "terminals", "brackets", "references"],
)
def test_a_chain_that_would_overflow_a_usual_stack_works(llm, wanted):
    assert texts(llm, wanted, n=1)[0].strip('" \t\r\n') == "a"
    assert threading.stack_size() == 0


def test_a_grammar_that_would_take_gigabytes_is_refused_unless_it_is_trusted(tiny_package):
    with LLM(tiny_package, threads=1, trust_grammars=False) as llm:
        with pytest.raises(RequestError, match="too complex"):
            texts(llm, {"regex": "a?" * 50_000})
        assert texts(llm, {"choice": ["well"]}, n=1) == ["well"]


def test_a_grammar_that_fails_midway_leaves_its_batch_alone(llm, monkeypatch):
    plain = SamplingParams(temperature=0, max_tokens=400, ignore_eos=True)
    expected = llm.generate("Go", plain)[0].token_ids
    monkeypatch.setattr(constraint, "MAX_SECONDS_PER_TOKEN", -1)
    with ThreadPoolExecutor() as threads:
        neighbour = threads.submit(llm.generate, "Go", plain)
        with pytest.raises(RequestError, match="one token took"):
            texts(llm, {"choice": ["well"]})
    assert neighbour.result()[0].token_ids == expected
    stats = llm.stats()
    assert stats.free_blocks == stats.total_blocks
