"""The vision tower in slices. Each is as short as it can be, so that no clock decides anything."""

import threading

import numpy as np
import pytest

from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.engine import core, tower
from aotpack.targets.cpu.run.paused_call import PausedCall
from support.pictures import noise, user

PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=3)
MODELS = [("qwen2_5_vl", "int8"), ("smolvlm", "f32")]
PHOTO = user(noise(500, 400), "What is it?")


@pytest.fixture
def slices(monkeypatch, package):
    """Counts them."""
    for each in [*MODELS, ("qwen3_vl", "f32")]:
        package(*each)  # a build runs the tower too
    taken, resume = [], PausedCall.resume
    monkeypatch.setattr(core, "time_slice", lambda *_: 0)
    monkeypatch.setattr(PausedCall, "resume", lambda *given: taken.append(1) or resume(*given))
    return taken


def tower_threads():
    return [thread for thread in threading.enumerate() if thread.name == "aotpack-tower"]


@pytest.mark.parametrize(("name", "weights"), MODELS)
@pytest.mark.parametrize("threads", [1, 3])
def test_decoding_goes_on_and_no_result_changes(name, weights, threads, package, slices):
    conversations = [user("Tell a story."), PHOTO]
    params = [SamplingParams(temperature=0, max_tokens=15, ignore_eos=True, logprobs=0), PARAMS]
    with LLM(package(name, weights), threads=threads) as llm:
        llm._frontend.engine.executor.can_pause = False  # as in a package of the first release
        expected = [llm.chat(*each)[0] for each in zip(conversations, params, strict=True)]
        assert not slices
    with LLM(package(name, weights), threads=threads) as llm:
        engine, encoded = llm._frontend.engine, []
        run = engine.runner.run
        engine.runner.run = lambda chunks, meanwhile: (
            chunks and encoded.append(engine.tower.encoded_images),
            run(chunks, meanwhile),
        )[1]
        assert llm.chat(conversations, params) == expected
    assert encoded[:15] == [0] * 15 and not tower_threads()


def test_one_op_of_a_large_picture_is_divided_too(package, slices):
    with LLM(package("qwen3_vl"), threads=1) as llm:
        (image,) = llm._frontend.prompts.from_messages(user(noise(512, 512))).images
        executor, counts = llm._frontend.engine.executor, []
        for copies in (1, 8):
            inputs = {name: np.tile(x, (copies, 1)) for name, x in image.tower_inputs().items()}
            inputs["cu_seqlens"] = np.int32([[0], [len(inputs["patches"])]])
            run = executor.begin("vision", inputs)
            slices.clear()
            while (outputs := run.resume(0)) is None:
                pass
            assert np.array_equal(np.hstack(outputs), np.hstack(executor.run("vision", inputs)))
            counts.append(len(slices))
    assert counts[1] > counts[0]


@pytest.mark.parametrize("leave", ["abort", "close"])
def test_it_stops_when_its_request_leaves(leave, package, slices):
    with LLM(package("qwen3_vl"), threads=2) as llm:
        expected = llm.chat(PHOTO, PARAMS)
    whole, paused = len(slices), threading.Event()
    slices.clear()
    with LLM(package("qwen3_vl"), threads=2) as llm:
        thread, step = llm._frontend.thread, llm._frontend.engine.step

        def step_and_leave():
            step()
            if len(slices) == whole // 2 and not paused.is_set():
                assert tower_threads()
                thread.abort(list(thread.engine.requests)) if leave == "abort" else thread.close()
                paused.set()

        thread.engine.step = step_and_leave
        prompt = llm._frontend.prompts.from_messages(PHOTO)
        thread.submit(llm._frontend.generations(prompt, PARAMS, lambda _: None))
        assert paused.wait(60)
        if leave == "abort":
            assert (llm.stats().encoded_images, len(slices), tower_threads()) == (0, whole // 2, [])
            assert llm.chat(PHOTO, PARAMS) == expected
    assert not tower_threads()


def test_its_slice_follows_what_the_step_cost_and_left_unused():
    assert [tower.time_slice(1, tokens, 512) for tokens in (1, 128, 256, 512)] == [4, 3, 1, 0.5]
