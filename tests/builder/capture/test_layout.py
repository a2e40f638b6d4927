"""A layout's indices say where in its node, of 4 rows and 6 columns, each element lies."""

import pytest
import torch

from aotpack.builder import UnsupportedModelError
from aotpack.builder.capture.layout import Layout, as_matrix, as_row, in_runs, narrowed
from aotpack.builder.graph import Graph, Rows, Value, op_name, value_of
from aotpack.builder.weights import Weight

INDICES = torch.arange(24).view(4, 6)


def laid_out(indices, multiple=1):
    graph = Graph()
    return graph, Layout(graph.add_input("x", Value(Rows("tokens", multiple), 6)), 4, indices)


def test_narrowing_keeps_the_arrangement_over_a_node_of_the_used_columns():
    graph, layout = laid_out(INDICES[:, 2:5].T)
    result = narrowed(graph, layout)
    assert (op_name(result.node), result.node.kwargs["start"]) == ("columns", 2)
    assert result.indices.equal(torch.arange(12).view(4, 3).T)


def test_scattered_and_repeated_columns_are_taken():
    result = narrowed(*laid_out(INDICES[:, [4, 0, 4]].T))
    assert (op_name(result.node), result.node.kwargs["sources"]) == ("take_columns", [4, 0, 4])
    assert result.indices.equal(torch.arange(12).view(4, 3).T)


@pytest.mark.parametrize("indices", [INDICES[:2], INDICES[[0, 0, 2, 3]], INDICES.diagonal()])
def test_dropped_rows_and_rows_that_differ_are_refused(indices):
    with pytest.raises(UnsupportedModelError, match="mixes tokens"):
        narrowed(*laid_out(indices))


def test_rows_regroup_only_in_runs_that_always_come_together():
    result = as_matrix(*laid_out(INDICES.view(2, 12), multiple=2))
    assert (op_name(result.node), result.rows) == ("regroup", 2)
    assert value_of(result.node) == Value(Rows("tokens"), 12)
    with pytest.raises(UnsupportedModelError, match="mixes tokens"):
        as_matrix(*laid_out(INDICES.view(2, 12), multiple=1))


def test_a_run_is_adjacent_columns_of_one_token():
    graph, heads = laid_out(INDICES.view(4, 2, 3).transpose(0, 1))
    assert in_runs(graph, heads).node is heads.node
    across_heads = in_runs(*laid_out(INDICES.view(4, 2, 3).mT))
    assert across_heads.node.kwargs["sources"] == [0, 3, 1, 4, 2, 5]
    with pytest.raises(UnsupportedModelError, match="mixes tokens"):
        in_runs(*laid_out(INDICES.T))


def test_a_constant_becomes_a_row_unless_it_differs_between_tokens():
    _, heads = laid_out(INDICES.view(4, 2, 3).transpose(0, 1))
    for_each_head = Weight.of("w", torch.tensor([1.0, 2.0]).view(2, 1, 1))
    assert as_row(for_each_head, heads).values().tolist() == [1, 1, 1, 2, 2, 2]
    with pytest.raises(UnsupportedModelError, match="treats some unlike others"):
        as_row(Weight.of("w", torch.ones(4, 1)), heads)
