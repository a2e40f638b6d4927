import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aotpack.runtime import LLM, EngineError, OptionError, RequestError, SamplingParams
from support import reference

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
ENDLESS = SamplingParams(temperature=0, ignore_eos=True)


@pytest.fixture
def llm(tiny_package):
    with LLM(tiny_package) as llm:
        yield llm


def test_prompts_may_be_text_or_ids_with_one_params_or_one_each(llm):
    short = SamplingParams(max_tokens=2, ignore_eos=True)
    by_text, by_ids = llm.generate(["once", [5, 6]], [GREEDY, short])
    assert (len(by_text.token_ids), len(by_ids.token_ids)) == (12, 2)
    assert llm.generate(np.array(by_text.prompt_token_ids), GREEDY)[0].text == by_text.text
    assert llm.generate([]) == []


def test_a_stream_equals_the_plain_reply(llm):
    params = SamplingParams(seed=3, max_tokens=60, ignore_eos=True, logprobs=0)
    messages = [{"role": "user", "content": "Hello"}]
    (whole,), pieces = llm.chat(messages, params), list(llm.stream(messages, params))
    assert len(pieces) == 60
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [value for piece in pieces for value in piece.logprobs] == whole.logprobs


def test_a_seeded_request_does_not_depend_on_its_neighbours(llm):
    seeded = SamplingParams(seed=5, n=3, max_tokens=10, ignore_eos=True)
    (alone,) = llm.generate("a", seeded)
    _, together = llm.generate(["b", "a"], [SamplingParams(max_tokens=5), seeded])
    assert together.outputs == alone.outputs
    assert len({tuple(output.token_ids) for output in alone.outputs}) == 3


def test_logits_and_logprobs_are_raw(checkpoint, package):
    prompt = list(range(50, 90))
    params = SamplingParams(
        temperature=0.1, max_tokens=1, logprobs=0, prompt_logprobs=0, logit_bias={7: 100}
    )
    with LLM(package("qwen3"), max_num_batched_tokens=9) as llm:
        logits, (result,) = llm.logits(prompt), llm.generate(prompt, params)
    np.testing.assert_allclose(logits, reference.logits(checkpoint("qwen3"), prompt), atol=1e-4)
    expected = (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))[range(40), [*prompt[1:], 7]]
    np.testing.assert_allclose(result.prompt_logprobs + result.logprobs, expected, atol=1e-4)


def test_threads_share_one_engine(llm):
    prompts = [[token] * token for token in range(1, 9)]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda prompt: llm.generate(prompt, GREEDY)[0], prompts))
    assert [r.token_ids for r in results] == [r.token_ids for r in llm.generate(prompts, GREEDY)]


def test_closing_a_stream_frees_its_blocks(llm, monkeypatch):
    executor, closed = llm._frontend.engine.executor, threading.Event()
    run = executor.run

    def run_once_closed(*arguments):
        assert llm._frontend.engine.stats().steps < 2 or closed.wait(60)
        return run(*arguments)

    monkeypatch.setattr(executor, "run", run_once_closed)
    stream = llm.stream("a", ENDLESS)
    next(stream)
    stream.close()
    closed.set()
    stats = llm.stats()
    assert (stats.running, stats.free_blocks) == (0, stats.total_blocks)
    assert stats.generation_tokens <= 2


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", {}, "empty"),
        ([1] * 512, {}, "512 tokens.*512"),
        ("x" * 30_000, {}, "30000 tokens"),
        ([475], {}, "475.*0 to 474"),
        ([-1], {}, "-1"),
        ([[1.5]], {}, "1.5"),
        ("\ud800", {}, "Unicode"),
        ("a", {"logit_bias": {475: 1}}, "logit_bias"),
        ("a", {"logit_bias": [4]}, "logit_bias"),
        ("a", {"ignore_eos": "no"}, "ignore_eos"),
        ("a", {"stop_token_ids": [-2]}, "stop_token_ids"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_request_is_refused_and_harms_nothing(prompt, params, message, llm):
    with pytest.raises(RequestError, match=message):
        llm.generate(prompt, SamplingParams(**params))
    assert llm.generate("a", GREEDY)[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 513}, "limit of 512"),
        ({"max_model_len": 400, "kv_cache_memory": "100K"}, "too small.*--kv-cache-memory"),
        ({"kv_cache_memory": 1}, "too small"),
        ({"threads": 0}, "--threads"),
        ({"max_num_seqs": None}, "--max-num-seqs"),
        ({"max_model_len": True}, "--max-model-len"),
        ({"device": "tpu"}, "--device tpu.*portable"),
    ],
)
def test_a_bad_option_is_named(options, message, tiny_package):
    with pytest.raises(OptionError, match=message):
        LLM(tiny_package, **options)


def test_a_nan_fails_only_its_own_request_and_leaves_nothing_in_the_cache(llm, monkeypatch):
    healthy, poisoned = list(range(40)), list(range(100, 140))
    expected = llm.generate(healthy, GREEDY)[0].token_ids
    executor = llm._frontend.engine.executor
    run = executor.run

    def poison(program, inputs):
        (logits,) = run(program, inputs)
        logits[inputs["token_ids"][inputs["output_rows"][:, 0], 0] == poisoned[-1]] = np.nan
        return [logits]

    monkeypatch.setattr(executor, "run", poison)
    neighbour = llm.stream(healthy, GREEDY)
    tokens = next(neighbour).token_ids
    with pytest.raises(EngineError, match="not finite"):
        llm.generate(poisoned, GREEDY)
    assert tokens + [token for piece in neighbour for token in piece.token_ids] == expected
    assert llm.generate([*poisoned, 1], GREEDY)[0].num_cached_tokens == 0


def test_numpys_numbers_are_numbers_and_wrong_types_are_refused(llm):
    seeded = [SamplingParams(seed=seed, max_tokens=np.int8(5)) for seed in (np.int64(3), 3)]
    first, second = llm.generate(["a", "a"], seeded)
    assert first.token_ids == second.token_ids
    for wrong in ({"params": {"seed": 3}}, {"cache_salt": ["a"]}, {"priority": "high"}):
        with pytest.raises(RequestError, match=next(iter(wrong))):
            llm.generate("a", **wrong)


def test_a_fault_in_one_requests_own_work_spares_the_engine(llm, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("aotpack.runtime.engine.sampler.Sampler.record", lambda *_: 1 / 0)
        with pytest.raises(EngineError, match="the request failed"):
            llm.generate("a", GREEDY)
    assert llm.generate("a", GREEDY)[0].finish_reason == "length"


def test_a_forked_child_gets_an_error_and_does_not_hang(llm, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(EngineError, match="fork"):
        patch.setattr("os.getpid", lambda: 1 << 30)
        llm.generate("a", GREEDY)


def test_when_the_engine_dies_every_caller_hears_of_it(llm, monkeypatch):
    monkeypatch.setattr(llm._frontend.engine.executor, "run", lambda *_: 1 / 0)
    for _ in range(2):
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            llm.generate("a", GREEDY)


def test_closing_or_dropping_it_ends_its_thread(tiny_package):
    before = set(threading.enumerate())
    closed, dropped = LLM(tiny_package), LLM(tiny_package)
    closed.close()
    del dropped
    gc.collect()
    assert set(threading.enumerate()) <= before
    with pytest.raises(EngineError, match="closed"):
        closed.generate("a")


def test_running_imports_nothing_of_the_builder(package):
    program = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "ziglang", "aotpack.builder"]))
from PIL import Image
from aotpack.runtime import LLM, SamplingParams
content = [{"type": "image", "image": Image.new("RGB", (9, 9))}]
with LLM(sys.argv[1]) as llm:
    params = SamplingParams(max_tokens=3, ignore_eos=True)
    print(len(llm.chat([{"role": "user", "content": content}], params)[0].token_ids))
"""
    command = [sys.executable, "-c", program, package("qwen3_vl")]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "3\n"
