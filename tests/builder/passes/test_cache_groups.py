from collections import Counter

import pytest

from aotpack.builder.graph import PAGING, Graph, Rows, Value
from aotpack.builder.passes.cache_groups import MAX_GROUPS, split_cache


def split(layers, max_model_len=4096):
    """Each layer is a window and a width, or minus the number of a layer whose values it reads."""
    graph, values, calls = Graph(), [], []
    paging = {name: graph.add_input(name, value) for name, value in PAGING.items()}
    for number, (_, width) in enumerate(layers):
        new = Value(Rows("tokens"), width)
        values.append(values[-width] if width <= 0 else graph.add_input(f"v{number}", new))
    for (window, _), v in zip(layers, values, strict=True):
        calls.append(graph.add_op("paged_attention", 8, q=v, k=v, v=v, window=window, **paging))
    graph.output(calls)
    groups = {group["input"]: group.get("window", 0) for group in split_cache(graph, max_model_len)}
    assert groups.keys() == {node.name for node in graph.inputs if "block_table" in node.name}
    return groups, [call.kwargs["block_table"].name for call in calls]


@pytest.mark.parametrize(
    ("layers", "groups"),
    [
        ([(0, 8)] * 4, {0: 1}),
        ([(4096, 8), (0, 8)], {0: 1}),
        ([(128, 8)] * 4, {128: 1}),
        ([(128, 8), (0, 8)] * 12, {0: 1, 128: 1}),
        ([(512, 8)] * 22 + [(0, 8)] * 4, {0: 1, 512: 6}),
        ([(512, 8)] * 52 + [(0, 8)] * 10, {0: 1, 512: 5}),
        ([(512, 8)] * 20 + [(0, 16)] * 5, {0: 1, 512: 2}),
        ([(512, 8), (64, 8), (0, 8)], {0: 1, 64: 1, 512: 1}),
    ],
    ids=lambda x: str(Counter(x)),
)
def test_groups_are_few_and_nearly_equal(layers, groups):
    windows, tables = split(layers)
    assert Counter(windows.values()) == groups
    assert [windows[table] for table in tables] == [window % 4096 for window, _ in layers]


def test_layers_that_share_values_share_a_group_with_the_longer_reach():
    windows, tables = split([(64, 8), (64, 8), (0, 0), (64, -1)])
    assert tables[0] == tables[2] != tables[1] == tables[3]
    assert [windows[table] for table in tables[:2]] == [0, 64]


def test_too_many_different_windows_keep_the_whole_cache():
    windows, _ = split([(window, 8) for window in range(1, MAX_GROUPS + 2)])
    assert windows == {"block_table": 0}
