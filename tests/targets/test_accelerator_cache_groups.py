"""A window's old blocks are freed on each accelerator's check route, and no answer changes."""

import numpy as np
import pytest

from aotpack.builder import build
from aotpack.builder.graph import PAGING, Graph, Rows, Value
from aotpack.builder.lowering.backend import Backend
from aotpack.builder.progress import Progress
from aotpack.builder.verify.tolerance import ERROR_LIMITS
from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.engine.caches.attention import most_window_blocks
from aotpack.runtime.package import Package
from aotpack.runtime.targets import find_target, resolve
from support import reference
from support.checkpoints import write_text_model
from support.no_libtpu import without_libtpu

WIDEST = {"xpu": "f32", "cuda": "f16", "tpu": "f32"}
TOLERANCES = {"xpu": 2e-4, "cuda": ERROR_LIMITS["float16"], "tpu": 2e-4}
WINDOW, BUDGET = 41, 50
# A full group of two layers, and two windowed ones.
LAYERS = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "max_position_embeddings": 2048,
}
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("target", "name", "shards"),
    [
        ("xpu", "gemma3", None),
        pytest.param("xpu", "gemma2", None, marks=slow),  # whose soft cap needs plain ops
        pytest.param("cuda", "gemma3", None, marks=slow),
        pytest.param("tpu", "gemma3", 1, marks=slow),
        pytest.param("tpu", "gemma2", 2, marks=slow),
    ],
)
def test_freed_blocks_go_to_other_groups_and_other_requests(target, name, shards, tmp_path):
    source, path = write_text_model(name, tmp_path / "model", **LAYERS), tmp_path / "model.pkg"
    options = {"token_buckets": "64", "tensor_parallel_size": shards} if shards else {}
    with without_libtpu():
        settings = {"weights": WIDEST[target], "target_options": options, "verify": False}
        package = Package.open(build(source, target=target, output=path, **settings))
    groups = package.manifest["model"]["cache_groups"]
    assert [group.get("window") for group in groups] == [None, WINDOW, WINDOW]

    with LLM(package, device="cpu") as llm:
        executor = llm._frontend.engine.executor
        size, block_bytes = executor.block_size, executor.block_bytes
    described = resolve(find_target(target).describer, target)(package)
    assert described.cache_bytes_per_token * size == block_bytes

    # Both cross into a new block as they decode. Their windows' blocks would not fit if kept.
    rng, whole = np.random.default_rng(0), 7 if size > 32 else 14
    prompts = [rng.integers(3, 400, n * size - 5).tolist() for n in (whole - 1, whole - 2)]
    blocks = 2 * whole + 4 * most_window_blocks(WINDOW, size, BUDGET)
    assert blocks < 3 * sum(len(prompt) // size for prompt in prompts)
    limits = {"kv_cache_memory": blocks * block_bytes, "max_model_len": whole * size}
    with LLM(package, device="cpu", max_num_batched_tokens=BUDGET, **limits) as llm:
        results = llm.generate(prompts, GREEDY)
        prompts.append(prompts[1] + results[1].token_ids + [5, 6, 7])
        results += llm.generate(prompts[2], GREEDY)
        assert llm.stats().total_blocks == blocks and not llm.stats().preemptions
    assert results[2].num_cached_tokens == (whole - 2) * size
    for prompt, result in zip(prompts, results, strict=True):
        tokens, logprobs = reference.greedy(source, prompt, GREEDY.max_tokens)
        assert result.token_ids == tokens
        np.testing.assert_allclose(result.logprobs, logprobs, atol=TOLERANCES[target])


def split(target, *changes):
    """The table and the number of each layer: a full one, and a windowed one for each change."""
    graph, calls = Graph(), []
    paging = {name: graph.add_input(name, value) for name, value in PAGING.items()}
    for number, change in enumerate([{"window": 0}, *changes]):
        op = {"layer": number, "head_dim": 16, "window": 9, "softcap": 0.0, "width": 32} | change
        width, is_shared = op.pop("width"), op.pop("is_shared", False)
        x = graph.add_input(f"x{number}", Value(Rows("tokens"), width))
        kv = calls[-1].kwargs["v"] if is_shared else x
        calls.append(graph.add_op("paged_attention", width, q=x, k=kv, v=kv, **op, **paging))
    graph.output(calls)
    with without_libtpu():
        backend = Backend(target, WIDEST[target], {}, Progress())
    graphs, _ = backend.split_cache({"decoder": graph}, max_model_len=512)
    return [(x.kwargs["block_table"].name, x.kwargs["layer"]) for x in graphs["decoder"].calls()]


@pytest.mark.parametrize("target", WIDEST)
def test_layers_share_a_tensor_only_where_they_cache_alike(target):
    tables = ["block_table", "block_table_1", "block_table_2"]
    assert split(target, {}, {}) == [(table, 0) for table in tables]
    unlike = [{"width": 64}, {"head_dim": 32}, {"is_shared": True}]
    for change in unlike + [{"softcap": 2.0}] * (target == "xpu"):
        assert split(target, {}, change) == [("block_table", layer) for layer in range(3)], change
