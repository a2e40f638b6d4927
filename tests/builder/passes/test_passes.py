"""Each pass changes the ops, and keeps the results."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from aotpack.builder.conformance.attention_cases import ATTENTION_CASES
from aotpack.builder.conformance.op_case import OpCase
from aotpack.builder.conformance.op_cases import CASES, make_case
from aotpack.builder.conformance.op_checks import reference_steps
from aotpack.builder.graph import Rows, value_of
from aotpack.builder.lowering.decompose import decomposable, decompose
from aotpack.builder.ops import ATTENTIONS, OPS, PRIMITIVES
from aotpack.builder.passes import columns, simplify
from aotpack.builder.passes.pad_heads import pad_heads
from aotpack.builder.passes.patterns import Call, rewrite
from support.graphs import assert_same_results, flattened, normal, op_names

GATE, UP, BIAS = normal(6, 8), normal(6, 8).flip(0), normal(6)


def after(graph, *passes):
    graph = graph.clone()
    for run in passes:
        run(graph)
        graph.prune()
    return graph


def test_a_shuffle_of_a_layers_outputs_goes_into_its_weight_unless_it_repeats_some():
    for order, expected in ([5, 0, 3], ["linear"]), ([5, 0, 5], ["linear", "take_columns"]):
        graph = flattened(lambda x, order=order: functional.linear(x, UP, BIAS)[:, order], x=8)
        shuffled = after(graph, columns.shuffle_weights)
        assert op_names(shuffled) == expected
        assert_same_results(shuffled, graph, {"x": normal(5, 8)})


def test_sibling_layers_merge_with_the_gate_first_and_zeros_for_a_missing_bias():
    def mlp(x):
        return functional.linear(x, UP, BIAS) * functional.silu(functional.linear(x, GATE))

    graph = flattened(mlp, x=8)
    simplified = after(graph, simplify.merge_sibling_linears, simplify.fuse_gated_activations)
    assert op_names(simplified) == ["linear", "gated_activation"]
    assert_same_results(simplified, graph, {"x": normal(5, 8)})


def test_columns_that_are_not_two_halves_are_no_gated_activation():
    graph = flattened(lambda x: functional.silu(x[:, :3]) * x[:, 3:6], x=8)
    assert op_names(after(graph, simplify.fuse_gated_activations)) == op_names(graph)


def test_rows_are_selected_before_the_last_row_wise_ops_and_after_any_other():
    case = OpCase("tail", "f32")
    op, x = case.graph.add_op, case.floats("x", 8)
    wanted = case.integers("output_rows", 1, None, "outputs")
    mixed = op("replace_rows", 8, x=x, source=x, indices=case.integers("sources", 1, None))
    tail = op("add", 8, x=x, other=op("softplus", 8, x=case.linear(mixed, 8, 8, bias=True)))
    case.graph.output([op("select_rows", 8, x=tail, indices=wanted)])
    hoisted = after(case.graph, simplify.hoist_row_selection)
    on_all_rows = [node for node in hoisted.calls() if value_of(node).rows == Rows("tokens")]
    assert [node.name for node in on_all_rows] == ["replace_rows"]
    assert_same_results(hoisted, case.graph, case.draw(9))


def test_an_op_decomposes_only_if_it_has_no_lowering_and_its_parts_have():
    parts = {"columns", "activation", "mul"}
    assert decomposable(parts) == {"gated_activation"}
    assert decomposable(parts | {"gated_activation"}) == decomposable(parts - {"mul"}) == set()


def assert_case_keeps_its_results(name, run):
    """Returns the graph after the pass."""
    case = make_case(name, "f32")
    changed = make_case(name, "f32")
    changed.graph = after(changed.graph, run)
    steps = zip(reference_steps(changed, 16), reference_steps(case, 16), strict=True)
    for (_, results), (_, expected) in steps:
        torch.testing.assert_close(results, expected)
    return changed.graph


@pytest.mark.parametrize(
    ("case", "op"),
    [
        ("products", "gated_activation"),
        ("products", "patch_conv"),
        ("ssd_scan", "ssd_scan"),
        ("experts", "fused_moe"),
    ],
)
def test_a_decomposition_equals_its_op_and_needs_only_the_parts_that_it_names(case, op):
    before = set(op_names(make_case(case, "f32").graph))
    lacking = decomposable(OPS[op].parts) & ({op} | OPS.keys() - before)
    graph = assert_case_keeps_its_results(case, partial(decompose, names=lacking))
    assert op in before and set(op_names(graph)) <= before - {op} | set(OPS[op].parts)


@pytest.mark.parametrize(
    "case", [*sorted(CASES.keys() - ATTENTION_CASES), "gated_experts", "ungated_experts"]
)
def test_the_primitives_and_linear_give_every_op_that_has_no_cache_or_state(case):
    lowered = {*PRIMITIVES, "linear"}
    graph = assert_case_keeps_its_results(case, partial(decompose, names=decomposable(lowered)))
    assert set(op_names(graph)) <= lowered


@pytest.mark.parametrize(
    ("case", "head_dims"), [("grouped_attention", {32}), ("encoder_attention", {32, 80})]
)
def test_padded_heads_attend_the_same(case, head_dims):
    rules = [pad_heads(Call(*ATTENTIONS), multiple=16)]
    graph = assert_case_keeps_its_results(case, partial(rewrite, rules=rules))
    assert {node.kwargs["head_dim"] for node in graph.calls(*ATTENTIONS)} == head_dims
