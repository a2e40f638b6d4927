"""Each op against its reference, by the check route."""

import numpy as np
import pytest
import torch

from aotpack.builder import ops
from aotpack.builder.conformance.attention_cases import BIASED_ATTENTION_CASES, _paged_layers
from aotpack.builder.conformance.op_cases import CASES, make_case
from aotpack.builder.conformance.primitive_cases import PRIMITIVE_CASES, _apply, _whole_numbers
from aotpack.builder.conformance.recurrent_cases import RECURRENT_CASES
from aotpack.builder.lowering.decompose import decomposable
from aotpack.targets.tpu import TARGET
from aotpack.targets.tpu.build.attention import encoder_attention
from aotpack.targets.tpu.build.compiler import TpuCompiler
from aotpack.targets.tpu.build.lowerings import LOWERINGS
from aotpack.targets.tpu.run.index import INDEX
from aotpack.targets.tpu.run.pjrt import PjrtExecutor

# A package has at most one program with a cache.
MOST_CASES = [name for name in CASES if name != "wide_attention"]
GENERAL_CASES = [*PRIMITIVE_CASES, "chunks_and_slopes", "biased_encoder_attention"]


def test_every_op_but_attention_both_ways_has_a_lowering_or_decomposes():
    public = {name for name, op in ops.OPS.items() if not op.is_internal}
    assert LOWERINGS.keys() | decomposable(LOWERINGS) == public - {"two_way_paged_attention"}


def test_recurrent_ops_equal_their_references(check_cases, check_route_only):
    check_cases(list(RECURRENT_CASES), "f32")


@pytest.mark.slow
@pytest.mark.parametrize("shards", [2, 3, 8])
def test_scans_equal_their_references_on_several_shards(check_cases, check_route_only, shards):
    check_cases(["ssd_scan", "gated_delta"], "f32", tensor_parallel_size=shards)


@pytest.mark.slow
@pytest.mark.libtpu
def test_libtpu_compiles_the_recurrent_ops_for_several_chips(check_cases):
    check_cases(list(RECURRENT_CASES), "f32", topology="v6e", tensor_parallel_size=4)


def test_ops_equal_their_references(check_cases, check_route_only):
    check_cases(MOST_CASES, "f32")


def test_primitives_equal_their_references(check_cases, check_route_only):
    check_cases(["functions", "runs"], "f32")


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "shards"), [("f32", 1), ("f32", 3), ("int8", 4), ("int4", 3)])
@pytest.mark.parametrize("name", ["gated_experts", "ungated_experts", *BIASED_ATTENTION_CASES])
def test_experts_and_biased_attention_equal_their_references(
    check_cases, check_route_only, name, weights, shards
):
    check_cases([name], weights, tensor_parallel_size=shards)


@pytest.mark.slow
def test_heads_may_be_512_wide(check_cases, check_route_only, monkeypatch):
    layers = {}, {"head_dim": 64, "window": 37}
    monkeypatch.setitem(
        CASES, "x", lambda case: _paged_layers(case, "paged_attention", 2, 1, 512, *layers)
    )
    check_cases(["x"], "f32")


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("grouped_attention", set()),
        ("sinks", {"biased_paged_attention"}),
        ("chunks_and_slopes", {"biased_paged_attention"}),
    ],
)
def test_the_compiler_says_which_attention_is_plain_ops(name, plain):
    compiler = TpuCompiler("f32", {x.name: x.default for x in TARGET.options}, LOWERINGS)
    assert compiler.plain_ops({name: make_case(name, "f32").graph}) == plain


def test_int4_products_and_lookups_equal_their_references(check_cases, check_route_only):
    check_cases(["products", "lookups"], "int4")


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantized_ops_equal_their_references_on_four_shards(
    check_cases, check_route_only, weights
):
    names = ["products", "lookups", "experts", "encoder_attention"]
    check_cases(names, weights, tensor_parallel_size=4)


def test_padding_adds_nothing_to_an_int4_product(check_cases, check_route_only, monkeypatch):
    """A shard's padding is not zero after a sigmoid, so its levels must be the zero point."""

    def make(case):
        inner = case.linear(case.floats("x", 30), 70, 30, bias=False)
        return [
            case.linear(case.graph.add_op("activation", 70, x=inner, kind="sigmoid"), 9, 70, False)
        ]

    monkeypatch.setitem(CASES, "x", make)
    check_cases(["x"], "int4", tensor_parallel_size=2)


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2, 4])
def test_a_cache_by_head_equals_the_reference(check_cases, check_route_only, wide_heads, shards):
    package = check_cases([wide_heads], "bf16", tensor_parallel_size=shards)
    assert all(x["by_head"] for x in package.json(INDEX)["programs"][wide_heads]["cache"])


@pytest.mark.slow
@pytest.mark.libtpu
@pytest.mark.parametrize("weights", ["f32", "bf16"])
def test_libtpu_compiles_the_experts_kernel(check_cases, experts_of_whole_lanes, weights):
    check_cases([experts_of_whole_lanes], weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", [MOST_CASES, ["wide_attention"], GENERAL_CASES], ids=["most", "wide", "general"]
)
@pytest.mark.parametrize(
    ("weights", "topology", "shards"),
    [
        ("f32", "v5e", 4),
        ("f32", "v6e", 3),
        ("bf16", "v6e", 1),
        ("int8", "v5e", 1),
        ("int8", "v6e", 8),
        ("int4", "v5e", 1),
        ("int4", "v6e", 4),
    ],
)
@pytest.mark.libtpu
def test_libtpu_compiles_every_op(check_cases, names, weights, topology, shards):
    check_cases(names, weights, topology=topology, tensor_parallel_size=shards)


@pytest.mark.slow
def test_a_whole_quotient_is_exact(check_cases, check_route_only, monkeypatch):
    def make(case):
        positions = _whole_numbers(case, "positions", 64, 3000)
        return [_apply(case, "floor", _apply(case, "div", positions, n)) for n in (41, 47, 61)]

    monkeypatch.setitem(CASES, "x", make)
    check_cases(["x"], "f32")


def test_stale_cache_contents_do_not_leak(check_cases, check_route_only, monkeypatch):
    allocate = PjrtExecutor.allocate_cache

    def allocate_stale(self, blocks):
        allocate(self, blocks)
        (cache,) = self._caches.values()
        cache[:] = [pages + np.nan for pages in cache]

    monkeypatch.setattr(PjrtExecutor, "allocate_cache", allocate_stale)
    check_cases(["wide_attention"], "f32")


@pytest.mark.parametrize("lengths", [[1300], [3, 509, 200, 1, 600, 64], [512]])
def test_encoder_attention_spans_tiles(lengths):
    q, k, v = torch.randn(3, 1400, 16, generator=torch.Generator().manual_seed(0))
    bounds = torch.tensor([0, *lengths], dtype=torch.int32).cumsum(0, dtype=torch.int32)
    used = sum(lengths)
    expected = ops.mm_encoder_attention(q[:used], k[:used], v[:used], bounds[:, None], 8, 0.4)
    padded = np.pad(bounds.numpy(), (0, 9 - len(bounds)))
    result = encoder_attention(q.numpy(), k.numpy(), v.numpy(), padded, 8, 0.4, np.float32)
    np.testing.assert_allclose(result[:used], expected, atol=2e-5)
    assert np.isfinite(result).all()


@pytest.mark.slow
@pytest.mark.parametrize("window", [0, 70, 600])
def test_an_encoders_window_and_bias_span_tiles(window):
    random = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1700, 16, generator=random)
    bias, bounds = torch.randn(2, 1201, generator=random), torch.tensor([0, 30, 1700]).int()
    expected = ops.biased_encoder_attention(q, k, v, bounds[:, None], 8, 0.4, window, bias)
    arrays = (x.numpy() for x in (q, k, v, bounds))
    result = encoder_attention(*arrays, 8, 0.4, np.float32, window, bias.numpy())
    np.testing.assert_allclose(result, expected, atol=2e-5)


def test_encoder_attention_needs_memory_in_proportion_to_its_rows():
    x, bounds = np.zeros((65536, 64), np.float32), np.zeros(16385, np.int32)
    compiled = encoder_attention.lower(x, x, x, bounds, 64, 1.0, np.float32).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * x.nbytes
