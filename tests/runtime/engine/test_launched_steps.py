"""An executor that takes a step on another thread, and hands back only what was asked for."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from aotpack.runtime import LLM, EngineError, SamplingParams, StructuredOutputsParams
from aotpack.runtime.outputs.detokenizer import Detokenizer
from aotpack.targets.cpu.run.executor import CpuExecutor
from support.pictures import noise, user

PROMPTS = [[40, 41, 42] * 7, [*range(50, 70), 50], [9]]
NGRAM = {"method": "ngram", "prompt_lookup_min": 1}
PLAIN = [{"temperature": 0}, {"seed": 1, "top_k": 2, "n": 2}, {"seed": 2, "stop": ["a", "e"]}]
WITH_LOGITS = [
    {"seed": 3, "logprobs": 2},
    {"seed": 4, "prompt_logprobs": 1},
    {"seed": 5, "frequency_penalty": 0.5},
    {"seed": 6, "structured_outputs": StructuredOutputsParams(regex="(1,[23];){9}")},
    {"max_tokens": 0, "prompt_logprobs": 0},
]


@pytest.fixture
def launching(monkeypatch):
    """Calling it makes the executors opened afterwards launch. It gives a record of their steps."""
    record = SimpleNamespace(rows_read=0, is_running=False, spoil=False)

    def launch(executor, program, inputs, draws):
        assert not record.is_running
        record.is_running, running = True, device.submit(executor.run, program, inputs)

        def wait(rows):
            (logits,) = running.result()
            logits[-1:] *= np.nan if record.spoil and len(draws) > 1 else 1
            record.is_running, record.rows_read = False, record.rows_read + rows
            return logits[:rows].copy(), executor.sample(logits, draws)

        return SimpleNamespace(wait=wait)

    def switch_on():
        monkeypatch.setattr(CpuExecutor, "launch", launch, raising=False)
        monkeypatch.setattr(CpuExecutor, "can_launch", True, raising=False)
        return record

    with ThreadPoolExecutor(1) as device:
        yield switch_on


def answers(llm, cases):
    params = [SamplingParams(**{"max_tokens": 40, "ignore_eos": True} | case) for case in cases]
    results = llm.generate(PROMPTS * len(cases), [each for each in params for _ in PROMPTS])
    return [(result.outputs, result.prompt_logprobs) for result in results]


@pytest.mark.parametrize("cases", [PLAIN, PLAIN + WITH_LOGITS], ids=["plain", "mixed"])
@pytest.mark.parametrize("options", [{}, {"speculative_config": NGRAM, "max_num_seqs": 3}], ids=str)
def test_answers_are_the_same_and_plain_ones_copy_no_logits(
    cases, options, launching, tiny_package
):
    with LLM(tiny_package, threads=1) as llm:
        expected = answers(llm, cases)
    record = launching()
    with LLM(tiny_package, threads=1, max_num_batched_tokens=16, **options) as llm:
        assert answers(llm, cases) == expected
        assert bool(llm.stats().accepted_tokens) == bool(options)
    assert bool(record.rows_read) == (cases != PLAIN)


def test_tokens_become_text_while_the_next_step_runs(launching, tiny_package, monkeypatch):
    record, overlapped, push = launching(), [], Detokenizer.push
    monkeypatch.setattr(
        Detokenizer, "push", lambda *given: overlapped.append(record.is_running) or push(*given)
    )
    with LLM(tiny_package, threads=1) as llm:
        params = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)
        parts = list(llm.stream(PROMPTS[0], params))
    assert overlapped == [True] * 8 + [False]
    assert [len(part.token_ids) for part in parts] == [1] * 9


def test_a_token_that_is_not_finite_fails_its_request(launching, tiny_package):
    launching().spoil = True
    with LLM(tiny_package, threads=1) as llm:
        with pytest.raises(EngineError, match="not finite"):
            llm.generate(PROMPTS, SamplingParams(max_tokens=9))
        assert llm.generate(PROMPTS[0], SamplingParams(max_tokens=9))[0].finish_reason


def test_pictures_and_recurrent_state_pass_through_it(launching, package):
    conversations = [user(noise(200, 160), "What?"), user("Only text."), user(noise(64, 64))] * 2
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    with LLM(package("qwen3_5"), threads=1) as llm:
        expected = llm.chat(conversations, params)
    launching()
    with LLM(package("qwen3_5"), threads=1) as llm:
        assert llm.chat(conversations, params) == expected
