import asyncio
from contextlib import aclosing
from threading import Event, Semaphore

import numpy as np
import pytest

from aotpack.runtime import LLM, AsyncLLM, EngineError, RequestError, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
ENDLESS = SamplingParams(temperature=0, ignore_eos=True)
MESSAGES = [{"role": "user", "content": "Hello"}]


def stalled(llm):
    """The engine runs one step each time that this is released, and sets the event before it."""
    executor, permits, waiting = llm._frontend.engine.executor, Semaphore(0), Event()
    run = executor.run

    def run_when_let(*arguments):
        waiting.set()
        assert permits.acquire(timeout=60)
        return run(*arguments)

    executor.run = run_when_let
    return permits, waiting


def test_it_has_every_method_of_its_twin():
    assert {n for n in dir(LLM) if n[0] != "_"} == {n for n in dir(AsyncLLM) if n[0] != "_"}


def test_it_answers_as_its_twin_does(tiny_package, package):
    prompts = [[token] for token in range(40)]

    async def main():
        async with (
            AsyncLLM(tiny_package, threads=1) as llm,
            AsyncLLM(package("bert_embedder"), threads=1) as embedder,
            AsyncLLM(package("bert_reranker"), threads=1) as reranker,
        ):
            with pytest.raises(RequestError, match="cannot embed"):
                await llm.embed("a")
            return (
                [r for (r,) in await asyncio.gather(*(llm.generate(p, GREEDY) for p in prompts))],
                await llm.chat(MESSAGES, GREEDY),
                [piece async for piece in llm.stream("a", GREEDY)],
                await llm.logits("a"),
                await embedder.embed("a"),
                await reranker.classify("a"),
                await reranker.score("a", ["b", "c"]),
            )

    with (
        LLM(tiny_package, threads=1) as llm,
        LLM(package("bert_embedder"), threads=1) as embedder,
        LLM(package("bert_reranker"), threads=1) as reranker,
    ):
        texts = llm.generate(prompts, GREEDY), llm.chat(MESSAGES, GREEDY)
        arrays = embedder.embed("a"), reranker.classify("a"), reranker.score("a", ["b", "c"])
        expected = (*texts, list(llm.stream("a", GREEDY)), llm.logits("a"), *arrays)
    np.testing.assert_equal(asyncio.run(main()), expected)


def test_cancelling_a_call_or_closing_a_stream_frees_its_blocks(tiny_package):
    async def main():
        async with AsyncLLM(tiny_package, threads=1) as llm:
            permits, waiting = stalled(llm)
            call = asyncio.create_task(llm.generate("a", ENDLESS))
            await asyncio.to_thread(waiting.wait)  # so the loop runs while the engine does not
            call.cancel()
            await asyncio.wait([call])
            permits.release(2)
            async with aclosing(llm.stream("b", ENDLESS)) as stream:
                await anext(stream)
            permits.release()
            return await llm.stats()

    stats = asyncio.run(main())
    assert (stats.running, stats.free_blocks) == (0, stats.total_blocks)


def test_closing_fails_an_open_call(tiny_package):
    async def main():
        llm = AsyncLLM(tiny_package, threads=1)
        permits, waiting = stalled(llm)
        call = asyncio.create_task(llm.generate("a", ENDLESS))
        await asyncio.to_thread(waiting.wait)
        llm._frontend.thread._post(None)  # as close() begins, and surely before the next step
        permits.release()
        await llm.close()
        with pytest.raises(EngineError, match="closed"):
            await call

    asyncio.run(main())


def test_the_engine_outlives_a_loop_that_closed_on_an_open_stream(tiny_package):
    llm, loop = AsyncLLM(tiny_package, threads=1), asyncio.new_event_loop()
    permits, _ = stalled(llm)
    permits.release()
    stream = llm.stream("a", GREEDY)
    loop.run_until_complete(anext(stream))
    loop.close()
    permits.release(99)
    assert len(asyncio.run(llm.generate("a", GREEDY))[0].token_ids) == 12
    asyncio.run(llm.close())
