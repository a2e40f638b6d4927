"""Runs the same prompts in each of the ways that the engine can take them."""

import random

from aotpack.runtime import LLM, SamplingParams

NEW_TOKENS = 20
PARAMS = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=5)


def random_prompts(vocab_size=400, lengths=(1, 16, 40, 80)):
    rng = random.Random(0)
    return [[rng.randrange(3, vocab_size) for _ in range(length)] for length in lengths]


def five_ways(path, prompts, **options):
    """The outputs for `prompts`, by the name of the way. Each way is shown to have happened."""
    results = {}
    with LLM(path, enable_prefix_caching=False, **options) as llm:
        results["alone"] = [llm.generate(prompt, PARAMS)[0] for prompt in prompts]
        block_size = llm._frontend.engine.executor.block_size
        block_bytes = llm._frontend.engine.executor.block_bytes
    with LLM(path, **options) as llm:
        results["batched"] = llm.generate(prompts, PARAMS)
        assert llm.stats().steps < 2 * NEW_TOKENS
        results["cached"] = llm.generate(prompts, PARAMS)
        assert any(result.num_cached_tokens for result in results["cached"])
    with LLM(path, max_num_batched_tokens=7, threads=3, **options) as llm:
        results["chunked"] = llm.generate(prompts, PARAMS)

    # Room for the prompts but not for all of their answers.
    blocks = sum(-(-len(prompt) // block_size) for prompt in prompts)
    with LLM(path, kv_cache_memory=blocks * block_bytes, threads=1, **options) as llm:
        results["preempted"] = llm.generate(prompts, PARAMS)
        stats = llm.stats()
        assert stats.preemptions and stats.free_blocks == stats.total_blocks
    return {way: [result.outputs[0] for result in outputs] for way, outputs in results.items()}
