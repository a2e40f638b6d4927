"""Steps and the vision tower run while Python does other work."""

from contextlib import closing

import numpy as np
import pytest

from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.engine.topk_topp_sampler import sample_tokens
from aotpack.runtime.errors import EngineError
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import Draw
from aotpack.targets.xpu.run.executor import XpuExecutor
from aotpack.targets.xpu.run.program import Program
from support.pictures import noise, user


@pytest.fixture(scope="module")
def path(package):
    return package("qwen3_vl_moe", "int8", "xpu")


@pytest.fixture(scope="module")
def recorded(path):
    """The inputs of the tower for a small picture and a large one, and those of a first step."""
    calls, begin = {"vision": [], "decoder": []}, XpuExecutor.begin

    def record(self, program, inputs, *draws):
        calls[program].append(inputs)
        return begin(self, program, inputs, *draws)

    with pytest.MonkeyPatch.context() as patch, LLM(path, device="cpu") as llm:
        patch.setattr(XpuExecutor, "begin", record)
        llm.logits([5, 6, 7, 8])
        for size in [(64, 64), (400, 300)]:
            llm.chat(user(noise(*size), "What is it?"), SamplingParams(max_tokens=1))
    return *calls["vision"], calls["decoder"][0]


@pytest.fixture(scope="module")
def executor(path):
    options = EngineOptions(device="cpu").for_executor()
    with closing(XpuExecutor(Package.open(path), options)) as opened:
        opened.allocate_cache(1)
        yield opened


def test_a_launched_step_gives_the_rows_asked_for_and_draws_from_the_rest(executor, recorded):
    step = recorded[2]
    (logits,) = executor.run("decoder", step)
    draws = [Draw(7, 0, 2, 0, 0, 1, 0), Draw(7, 1, 3, 0, 1.5, 0.9, 0)]
    rows, tokens = executor.launch("decoder", step, draws).wait(2)
    executor.run("decoder", step | {"token_ids": step["token_ids"] + 1})  # which overwrites neither
    assert np.array_equal(rows, logits[:2]) and tokens == sample_tokens(logits, draws)


def test_steps_run_beside_the_tower(executor, recorded):
    _, large, step = recorded
    features, logits = executor.run("vision", large), executor.run("decoder", step)
    tower, outputs = executor.begin("vision", large), None
    while outputs is None:
        np.testing.assert_equal(executor.run("decoder", step), logits)
        outputs = tower.resume(0)
    np.testing.assert_equal(outputs, features)


def test_a_cancelled_picture_does_not_harm_the_next(executor, recorded):
    small, large, _ = recorded
    expected = executor.run("vision", small)
    for _ in range(20):
        tower = executor.begin("vision", large)
        tower.resume(0.001)
        tower.cancel()
        np.testing.assert_equal(executor.run("vision", small), expected)


def test_a_picture_waits_for_a_cancelled_one_and_blocks_no_step(executor, recorded, monkeypatch):
    small, large, _ = recorded
    expected = executor.run("vision", small)
    with monkeypatch.context() as patch:
        patch.setattr(Program, "ends_within", lambda *_: False)
        executor.begin("vision", large).resume(0)
        patch.delattr(Program, "drain")
        tower = executor.begin("vision", small)
        assert tower.resume(0) is None
    while (outputs := tower.resume(1)) is None:
        pass
    np.testing.assert_equal(outputs, expected)


def test_a_tower_that_fails_names_itself_and_can_run_again(executor, recorded):
    small, large, _ = recorded
    first = next(iter(small))
    tower = executor.begin("vision", small | {first: large[first]})
    with pytest.raises(EngineError, match="the vision program failed on cpu"):
        while tower.resume(1) is None:
            pass
    tower.cancel()
    assert np.isfinite(np.hstack(executor.run("vision", large))).all()


def test_launching_changes_no_answer(path, monkeypatch):
    """In one batch, of which only some requests need their logits on the host."""
    chats = [user(noise(64, 64), "What is it?"), user("Hello"), user("a b a b a b a")]
    params = [
        SamplingParams(seed=1, max_tokens=8, ignore_eos=True, logprobs=logprobs)
        for logprobs in (None, 0, None)
    ]

    def answers():
        with LLM(path, device="cpu") as llm:
            return [(x.token_ids, x.text) for x in llm.chat(chats, params)]

    launched = answers()
    monkeypatch.setattr(XpuExecutor, "can_launch", False)
    monkeypatch.setattr(XpuExecutor, "can_pause", False)
    assert launched == answers()
