"""Layers that read another's keys and values, with and without the rotary fusion."""

from functools import partial

import pytest
import torch

from aotpack.builder.conformance.op_cases import CASES, make_case
from aotpack.builder.conformance.op_checks import CompiledCases
from aotpack.builder.graph import PAGING, width_of
from aotpack.builder.weights import Weight
from aotpack.targets.cpu.build.codegen import generate
from aotpack.targets.cpu.build.lowerings import LOWERINGS, RULES

NARROW, WIDE = 24, 512


def layers(case):
    """Seven layers, of which the first four have keys and values of their own."""
    op, paging = case.graph.add_op, {n: case.graph.add_input(n, v) for n, v in PAGING.items()}
    tables = torch.arange(30, dtype=torch.int32).view(2, -1)
    steps = ({0: 1}, {0: 70, 1: 5}, {1: 131, 0: 1}, {0: 1, 1: 1})
    case.steps = lambda _: case.draw_steps(steps, block_table=tables)
    table, other_table = (case.floats(name, 20, spread=0.7) for name in ("table", "other_table"))
    results = []

    def normed(x, head_dim, loud_column):
        """So that each query would choose other smoothing factors."""
        scales = torch.ones(head_dim).index_fill(0, torch.tensor(loud_column), 4)
        return op("rms_norm", width_of(x), x=x, weight=Weight.of("scales", scales), epsilon=1e-6)

    def rotated(x, head_dim, table=table):
        return op("apply_rotary_emb", width_of(x), x=x, table=table, head_dim=head_dim)

    def attend(q, k, v, head_dim, name="paged_attention", **settings):
        usual = {"head_dim": head_dim, "scale": 0.5 * head_dim**-0.5, "window": 0, "softcap": 0.0}
        arguments = paging | usual | settings
        results.append(op(name, width_of(q), q=q, k=k, v=v, layer=len(results), **arguments))

    q, k, v, other_v = (case.floats(name, 2 * NARROW) for name in ("q", "k", "v", "other_v"))
    wide_q, wide_k, wide_v = (case.floats(f"wide_{name}", WIDE) for name in "qkv")
    keys = rotated(normed_k := normed(k, NARROW, 0), NARROW)
    wide_keys = rotated(normed(wide_k, WIDE, 0), WIDE)
    attend(rotated(normed(q, NARROW, 1), NARROW), keys, v, NARROW)
    attend(normed(wide_q, WIDE, 1), wide_keys, wide_v, WIDE)
    attend(rotated(q, NARROW), keys, other_v, NARROW)
    attend(*(rotated(x, NARROW, other_table) for x in (q, normed_k)), v, NARROW)

    biases = {"chunk": 0, "slopes": None, "sinks": case.weight(4), "window": 37}
    more_heads = rotated(normed(case.floats("more_heads", 4 * NARROW), NARROW, 2), NARROW)
    attend(more_heads, keys, v, NARROW, "biased_paged_attention", **biases)
    attend(normed(q, NARROW, 3), keys, v, NARROW)
    attend(rotated(normed(wide_q, WIDE, 2), WIDE), wide_keys, wide_v, WIDE)
    return results


@pytest.fixture(autouse=True)
def _case(monkeypatch):
    monkeypatch.setitem(CASES, "layers", layers)


@pytest.mark.parametrize("overridden", [[], ["apply_rotary_emb"], ["paged_attention"]])
def test_only_layers_with_the_same_keys_and_values_store_none(overridden):
    lowerings = LOWERINGS | {name: partial(LOWERINGS[name]) for name in overridden}
    generated = generate({"main": make_case("layers", "f32").graph}, lowerings, cache_bits=32)
    calls = [line for line in generated.source.splitlines() if "paged_attention(" in line]
    assert [".is_cached = true" in call for call in calls] == [False] * 4 + [True] * 3
    floats_a_token = 2 * (3 * 2 * 32 + WIDE)  # a narrow head is padded to 32
    assert generated.block_bytes == 16 * 4 * floats_a_token + 64  # an odd number of cache lines


def test_biased_attention_fuses_its_rotary_embedding_too():
    case = make_case("layers", "f32")
    fused, _ = RULES.apply("main", case.graph, LOWERINGS)
    assert len(fused.calls("biased_paged_attention_with_rotary")) == 1
    inputs = case.steps(16)[0] | {"cache": torch.zeros(7, 2, 30, 16, WIDE)}
    torch.testing.assert_close(fused.evaluate(inputs), case.graph.evaluate(inputs))


@pytest.mark.parametrize(
    ("weights", "cache"),
    [
        ("bf16", "auto"),
        pytest.param("bf16", "int8", marks=pytest.mark.slow),
        pytest.param("f32", "auto", marks=pytest.mark.slow),
    ],
)
def test_each_layer_equals_the_reference(weights, cache, tmp_path):
    options = {"target": "cpu", "weights": weights, "target_options": {"kv_cache_dtype": cache}}
    compiled = CompiledCases(["layers"], tmp_path / "layers.pkg", **options)
    assert compiled.variants
    for variant in compiled.variants:
        compiled.check("layers", variant)
