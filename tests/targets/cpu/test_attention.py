"""The integer cache, and keys shared among threads."""

from contextlib import closing

import numpy as np
import pytest
import torch

from aotpack.builder import build
from aotpack.builder.conformance.attention_cases import ATTENTION_CASES, BIASED_ATTENTION_CASES
from aotpack.builder.conformance.model_checks import five_ways, prompts_for
from aotpack.builder.conformance.op_case import column
from aotpack.builder.conformance.op_cases import CASES, make_case
from aotpack.builder.conformance.op_checks import CompiledCases
from aotpack.builder.graph import PAGING, Rows, Value
from aotpack.builder.weights import Weight
from aotpack.runtime import OptionError
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import open_executor
from support.checkpoints import edit_tensors, write_text_model

HEADS, KV_HEADS, HEAD_DIM, TOKENS = 6, 2, 24, 1700
SLOPES = Weight.of("slopes", 4 ** -torch.arange(1.0, HEADS + 1))
SINKS = Weight.of("sinks", torch.linspace(-2, 8, HEADS))
LAYERS = (
    ("paged_attention", {"window": 0}),
    ("paged_attention", {"window": 600}),
    ("biased_paged_attention", {"window": 0, "chunk": 1100, "slopes": SLOPES, "sinks": SINKS}),
)
BLOCKS = -(-TOKENS // 16)
INT8_CACHE = {"kv_cache_dtype": "int8"}


def long_attention(case):
    q, k, v = (
        case.floats(name, heads * HEAD_DIM)
        for name, heads in {"q": HEADS, "k": KV_HEADS, "v": KV_HEADS}.items()
    )
    paging = {name: case.graph.add_input(name, value) for name, value in PAGING.items()}
    settings = {"head_dim": HEAD_DIM, "scale": HEAD_DIM**-0.5, "softcap": 0.0}
    return [
        case.graph.add_op(op, HEADS * HEAD_DIM, q=q, k=k, v=v, **paging, **settings | own, layer=n)
        for n, (op, own) in enumerate(LAYERS)
    ]


def long_encoder(case):
    """With the rotary fusion, and windows that start in a later split of the keys."""
    op, table, width = case.graph.add_op, case.floats("table", 20, spread=0.7), KV_HEADS * HEAD_DIM
    q, k, v = (case.floats(name, width) for name in "qkv")
    q, k = (op("apply_rotary_emb", width, x=x, table=table, head_dim=HEAD_DIM) for x in (q, k))
    bounds = case.graph.add_input("cu_seqlens", Value(Rows("bounds"), 1, "int32"))
    case.steps = lambda _: [case.draw(1230) | {"cu_seqlens": column([0, 30, 1230])}]
    usual = {"q": q, "k": k, "v": v, "cu_seqlens": bounds, "head_dim": HEAD_DIM, "scale": 0.2}
    return [
        op("biased_encoder_attention", width, **usual, window=window, bias=bias)
        for window, bias in ((1, None), (65, None), (600, case.weight(KV_HEADS, 257)))
    ]


@pytest.fixture(scope="module", params=["f32", "bf16"])
def compiled(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(CASES, "long", long_attention)
        patch.setitem(CASES, "long_encoder", long_encoder)
        path = tmp_path_factory.mktemp("long") / "long.pkg"
        yield CompiledCases(["long", "long_encoder"], path, target="cpu", weights=request.param)


def step(tensors, start, end):
    return {name: x[start:end] for name, x in tensors.items()} | {
        "query_starts": np.int32([[0], [end - start]]),
        "context_lengths": np.int32([[end]]),
        "block_table": np.arange(BLOCKS, dtype=np.int32)[None, ::-1].copy(),
    }


def attend(compiled, variant, tensors, cuts, threads):
    options = EngineOptions(device=variant.device, threads=threads).for_executor()
    with closing(open_executor(compiled.package, options)) as executor:
        executor.allocate_cache(BLOCKS)
        steps = zip([0, *cuts], [*cuts, TOKENS], strict=True)
        return np.hstack([executor.run("long", step(tensors, *bounds)) for bounds in steps])


def reference(tensors):
    cache = torch.zeros(len(LAYERS), 2, BLOCKS, 16, KV_HEADS * HEAD_DIM)
    inputs = {name: torch.from_numpy(x) for name, x in step(tensors, 0, TOKENS).items()}
    return np.stack(make_case("long", "f32").graph.evaluate(inputs | {"cache": cache}))


def drawn():
    random = np.random.default_rng(0)
    widths = {"q": HEADS * HEAD_DIM, "k": KV_HEADS * HEAD_DIM, "v": KV_HEADS * HEAD_DIM}
    return {name: random.standard_normal((TOKENS, n), np.float32) for name, n in widths.items()}


def test_a_long_sequence_gives_the_same_bits_whole_and_shared_among_threads(compiled):
    tensors = drawn()
    for variant in compiled.variants:
        whole = attend(compiled, variant, tensors, [], threads=1)
        cuts = [511, 512, 513, 1020, 1026, 1111, 1112, 1690, 1699]
        assert np.array_equal(whole, attend(compiled, variant, tensors, cuts, threads=3))


def test_a_long_text_in_an_encoder_equals_the_reference(compiled):
    for variant in compiled.variants:
        compiled.check("long_encoder", variant)


def test_a_text_in_an_encoder_gives_the_same_bits_alone_and_packed(compiled):
    (inputs,) = make_case("long_encoder", "f32").steps(16)
    packed = {name: x.numpy() for name, x in inputs.items()}
    alone = {name: x[30:] for name, x in packed.items()} | {"cu_seqlens": np.int32([[0], [1200]])}
    with closing(open_executor(compiled.package, EngineOptions().for_executor())) as executor:
        together, apart = (np.stack(executor.run("long_encoder", x)) for x in (packed, alone))
    assert np.array_equal(together[:, 30:], apart)


def uniform_and_alike(tensors):
    """Every weight and every value is at its largest, which is the worst case for the sums."""
    tensors["q"][:] = tensors["k"][:] = tensors["v"][:] = 1


def outlier_channel(tensors):
    tensors["k"][:, 3] += 300


def sink(tensors):
    tensors["q"][:, ::HEAD_DIM] = 4
    tensors["k"][0, ::HEAD_DIM], tensors["v"][0] = 14, tensors["v"][0] / 100


def beyond_float16(tensors):
    tensors["v"] *= 1e6
    tensors["v"][::7] = tensors["k"][::5] = tensors["q"][::3] = 0


def tiny(tensors):
    tensors["v"] *= 1e-7


@pytest.mark.parametrize("change", [uniform_and_alike, outlier_channel, sink, beyond_float16, tiny])
def test_hard_inputs_stay_close_to_the_reference(change, compiled):
    change(tensors := drawn())
    expected = reference(tensors)
    for variant in compiled.variants:
        errors = attend(compiled, variant, tensors, [], threads=1) - expected
        limit = 1e-4 if variant.arithmetic == "float32" else 1e-2
        assert np.linalg.norm(errors) < limit * np.linalg.norm(expected), variant.name


@pytest.mark.parametrize(("name", "ending"), [("qwen2", "_proj.bias"), ("qwen3", "_norm.weight")])
def test_huge_columns_in_keys_and_queries_cost_little(name, ending, tmp_path):
    def enlarge(tensors):
        for key, x in tensors.items():
            if key.endswith(("q" + ending, "k" + ending)):
                heads = x.view(-1, 32)
                loud, quiet = (15, 14) if key.endswith("k" + ending) else (14, 15)
                heads[:, loud], heads[:, [quiet, quiet + 16]] = 400, 1 / 400

    model = edit_tensors(write_text_model(name, tmp_path / name, head_dim=32), enlarge)
    path = build(model, weights="bf16", output=tmp_path / "loud.pkg")
    variants = Package.open(path).manifest["verification"]["variants"]
    assert max(variant.get("compilation_error", 0) for variant in variants) < 0.01


@pytest.mark.slow
def test_an_int8_cache_equals_the_ops_references(tmp_path):
    cases = [*ATTENTION_CASES, *BIASED_ATTENTION_CASES]
    compiled = CompiledCases(
        cases, tmp_path / "cases.pkg", target="cpu", weights="bf16", target_options=INT8_CACHE
    )
    for variant in compiled.variants:
        for case in cases:
            compiled.check(case, variant)


@pytest.mark.slow
def test_an_int8_cache_is_smaller_verifies_and_is_the_same_in_every_way(smollm_package, tmp_path):
    model = Package.open(smollm_package).manifest["source"]["model"]
    path = build(model, output=tmp_path / "small.pkg", target_options=INT8_CACHE)
    small, usual = (Package.open(each).manifest for each in (path, smollm_package))
    assert small["target_settings"]["block_bytes"] < 0.53 * usual["target_settings"]["block_bytes"]
    assert small["verification"]["kl_divergence"] < 0.02
    results = five_ways(path, prompts_for(path), None)
    assert all(outputs == results["alone"] for outputs in results.values())


def test_a_cache_type_that_cannot_be_had_is_named(checkpoint, tmp_path):
    source, path = checkpoint("qwen3"), tmp_path / "x.pkg"
    with pytest.raises(OptionError, match="--kv-cache-dtype fp8 is not among"):
        build(source, output=path, target_options={"kv_cache_dtype": "fp8"})
    with pytest.raises(OptionError, match="does not go with --weights f32"):
        build(source, output=path, weights="f32", target_options=INT8_CACHE)
