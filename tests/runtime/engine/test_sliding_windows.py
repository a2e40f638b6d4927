"""A window's old blocks are freed, and no answer changes."""

import numpy as np
import pytest

from aotpack.builder import build
from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.package import Package
from aotpack.targets.cpu.build.compiler import CpuCompiler
from support import reference
from support.checkpoints import write_text_model

ONE_IN_SIX = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "sliding_window": 512,
    "max_position_embeddings": 16384,
    "num_attention_heads": 2,
}
GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=0)


@pytest.mark.parametrize(("name", "version"), [("gemma3", 2), ("mistral", 1)])
def test_blocks_that_windows_free_are_used_again(name, version, checkpoint, package):
    """A model whose layers all have one window needs no second table, so old runtimes read it."""
    manifest, prompt = Package.open(package(name)).manifest, [*range(100, 400)]
    groups = manifest["model"]["cache_groups"]
    blocks = sum(5 if group["kind"] == "window" else 20 for group in groups)
    memory = blocks * manifest["target_settings"]["block_bytes"]
    tokens, logprobs = reference.greedy(checkpoint(name), prompt, GREEDY.max_tokens)
    with LLM(package(name), kv_cache_memory=memory, max_num_batched_tokens=30) as llm:
        results = [llm.generate(prompt, GREEDY)[0] for _ in range(2)]
    assert manifest["format_version"] == version
    assert [result.num_cached_tokens for result in results] == [0, 288]
    for result in results:
        assert result.token_ids == tokens
        np.testing.assert_allclose(result.logprobs, logprobs, atol=2e-4)


@pytest.mark.slow
def test_five_windows_in_six_hold_four_times_as_many_long_requests(tmp_path, monkeypatch):
    folder = write_text_model("gemma3", tmp_path / "model", **ONE_IN_SIX)
    grouped = build(folder, output=tmp_path / "grouped.pkg")
    monkeypatch.delattr(CpuCompiler, "takes_cache_groups")
    whole = build(folder, output=tmp_path / "whole.pkg")
    memory = 2 * 1000 * Package.open(whole).manifest["target_settings"]["block_bytes"]
    params = SamplingParams(temperature=0, max_tokens=400, ignore_eos=True, logprobs=0)
    prompts = np.random.default_rng(0).integers(400, size=(10, 15_600)).tolist()

    def run(path, prompts):
        """With the most requests that were past their prompts at once."""
        with LLM(path, kv_cache_memory=memory) as llm:
            engine, answering = llm._frontend.engine, [0]
            step, running = engine.step, engine.scheduler.running
            engine.step = lambda: (
                step(),
                answering.append(sum(r.computed > 15_600 for r in running)),
            )
            outputs = [result.outputs for result in llm.generate(prompts, params)]
            assert not llm.stats().preemptions
        return outputs, max(answering)

    (expected, before), (outputs, after) = run(whole, prompts[:3]), run(grouped, prompts)
    assert outputs[:3] == expected
    assert before == 2 and after >= 4 * before
