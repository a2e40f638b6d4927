"""A vision tower's attention in 8 bits, on the variants that have a byte dot product."""

from contextlib import closing

import numpy as np
import pytest
import torch

from aotpack.builder.conformance.op_case import column
from aotpack.builder.conformance.op_cases import CASES, make_case
from aotpack.builder.conformance.op_checks import CompiledCases
from aotpack.builder.graph import Rows, Value
from aotpack.builder.weights import Matrix, Weight
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import open_executor
from support.instruction_sets import with_emulated_avx512

HEADS, HEAD_DIM = 2, 72
WIDTH = HEADS * HEAD_DIM
# Whole tiles, a segment that is too short for them, and a last tile of one key and of seven.
BOUNDS = [0, 256, 286, 415, 806]
WITHOUT_BYTE_DOTS = {"avx2", "portable", "neon"}


def tower(case):
    op, table = case.graph.add_op, case.floats("table", HEAD_DIM)
    q, k, v = (case.floats(name, WIDTH) for name in "qkv")
    layer = op(
        "linear", 32, x=v, weight=Matrix((Weight.of("w", torch.eye(32, WIDTH)),), "int8"), bias=None
    )
    q, k = (op("apply_rotary_emb", WIDTH, x=x, table=table, head_dim=HEAD_DIM) for x in (q, k))
    bounds = case.graph.add_input("cu_seqlens", Value(Rows("bounds"), 1, "int32"))
    settings = {"cu_seqlens": bounds, "head_dim": HEAD_DIM, "scale": HEAD_DIM**-0.5}
    return [op("mm_encoder_attention", WIDTH, q=q, k=k, v=v, **settings), layer]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    path = tmp_path_factory.mktemp("tower") / "tower.pkg"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(CASES, "vision", tower)
        patch.setitem(CASES, "encoder", tower)
        with with_emulated_avx512():
            cases = CompiledCases(["vision", "encoder"], path, target="cpu", weights="int8")
        yield cases


def ordinary(largest_angle=3.0):
    random = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, BOUNDS[-1], WIDTH, generator=random)
    angles = torch.rand(BOUNDS[-1], HEAD_DIM // 2, generator=random) * largest_angle
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    return {"table": table, "q": q, "k": k, "v": v, "cu_seqlens": column(BOUNDS)}


def with_large_means():
    inputs = ordinary(largest_angle=0)
    return inputs | {"k": inputs["k"] + 30, "v": inputs["v"] + 30}


def with_a_loud_column():
    inputs = ordinary(largest_angle=0)
    inputs["k"][:, 3] *= 12
    inputs["q"][:, 3] /= 12
    return inputs


def with_a_sink():
    """One key takes half of the attention, and leaves the others under a level each."""
    inputs = ordinary(largest_angle=0)
    inputs["q"][:, ::HEAD_DIM] = 8
    inputs["k"][:, ::HEAD_DIM] = 0
    inputs["k"][BOUNDS[:-1], ::HEAD_DIM] = 7
    inputs["v"] += 3
    inputs["v"][BOUNDS[:-1]] = 0
    return inputs


def attend(compiled, variant, inputs, program="vision", threads=2):
    options = EngineOptions(device=variant.device, threads=threads).for_executor()
    with closing(open_executor(compiled.package, options)) as executor:
        return executor.run(program, {name: x.numpy() for name, x in inputs.items()})[0].copy()


@pytest.mark.parametrize("make", [ordinary, with_large_means, with_a_loud_column, with_a_sink])
def test_it_is_close_to_the_reference(compiled, make):
    inputs = make()
    expected = make_case("vision", "int8").graph.evaluate(inputs)[0].numpy()
    spread = np.linalg.norm(expected - expected.mean(axis=0), axis=1).mean()
    for variant in compiled.variants:
        errors = np.linalg.norm(attend(compiled, variant, inputs) - expected, axis=1) / spread
        assert errors.mean() < 0.03 and errors.max() < 0.1, variant.name


@pytest.mark.slow
def test_a_ragged_tile_fits_the_least_scratch(compiled, tmp_path):
    inputs = {name: x[:129] for name, x in ordinary().items()} | {"cu_seqlens": column([0, 129])}
    options = {"target": "cpu", "weights": "int8", "target_options": {"kv_cache_dtype": "int8"}}
    with with_emulated_avx512():
        small = CompiledCases(["vision"], tmp_path / "x.pkg", **options)
    for variant in (x for x in small.variants if x.name not in WITHOUT_BYTE_DOTS):
        np.testing.assert_array_equal(*(attend(x, variant, inputs) for x in (small, compiled)))


def test_only_a_towers_long_segments_take_8_bits(compiled):
    for variant in compiled.variants:
        tower, text = (attend(compiled, variant, ordinary(), x) for x in ("vision", "encoder"))
        in_bytes = [(x != 0).any() for x in np.split(tower - text, BOUNDS[1:-1])]
        has_dots = variant.name not in WITHOUT_BYTE_DOTS
        assert in_bytes == [has_dots, False, has_dots, has_dots], variant.name


def test_a_segment_gives_the_same_bits_alone_and_on_any_threads(compiled):
    packed, start = ordinary(), BOUNDS[-2]
    alone = {name: x[start:] for name, x in packed.items()}
    alone["cu_seqlens"] = column([0, BOUNDS[-1] - start])
    for variant in compiled.variants:
        expected = attend(compiled, variant, packed, threads=1)[start:]
        np.testing.assert_array_equal(attend(compiled, variant, alone, threads=5), expected)


@pytest.mark.parametrize("name", "qkv")
def test_a_nan_stays_a_nan_and_in_its_segment(compiled, name):
    inputs = ordinary()
    inputs[name][100, 0] = np.nan
    for variant in compiled.variants:
        result = attend(compiled, variant, inputs)
        assert np.isnan(result[100, 0]), variant.name
        assert np.isfinite(result[BOUNDS[1] :]).all(), variant.name
