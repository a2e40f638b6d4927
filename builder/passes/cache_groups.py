"""Divides a decoder's attention layers into cache groups, each with a block table of its own.

All groups draw on the same blocks, so a block is as large as the widest group. With five windowed
layers for each full one, there are six groups, and a block holds a sixth of the layers.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from torch import fx

from aotpack.builder.graph import PAGING, Graph, arguments_of, width_of
from aotpack.builder.ops import PAGED_ATTENTIONS
from aotpack.runtime.package.cache_groups import plain_groups
from aotpack.runtime.package.manifest import CacheGroup

MAX_GROUPS = 32  # each costs a little time in every step
_PADDING = 1.1  # that is worth having fewer groups


class _Layer(NamedTuple):
    """The attention calls that cache the same values."""

    calls: list[fx.Node]
    width: int


def can_share_tensors(
    graph: Graph, form: Callable[[Mapping[str, Any]], Hashable] = lambda op: None
) -> bool:
    """Whether a target that keeps a tensor for each `layer` can take groups.

    Any layer may come to share any other's, so all must have one shape, and one `form` of the
    target's own. Layers that read another's values would get its number, and write over its keys.
    """
    ops = [arguments_of(call) for call in graph.calls(*PAGED_ATTENTIONS)]
    forms = {(width_of(op["k"]), width_of(op["v"]), op["head_dim"], form(op)) for op in ops}
    return len(forms) == 1 and len({op["v"] for op in ops}) == len(ops)


def split_cache(graph: Graph, max_model_len: int) -> list[CacheGroup]:
    """Rewrites the graph, unless it has no window that a sequence can outgrow.

    `layer` then counts within a group. No two groups hold one block at once, so the layers that
    have one number can share a tensor.
    """
    by_window = _layers_by_window(graph, max_model_len)
    plain = plain_groups([node.name for node in graph.inputs])
    if not any(by_window):
        return plain
    groups, first_table = [], next(node for node in graph.inputs if node.name == "block_table")
    for number, (window, layers) in enumerate(_best_packing(by_window)):
        table = first_table
        if number:
            with graph.inserting_after(graph.inputs[-1]):
                table = graph.add_input(f"block_table_{number}", PAGING["block_table"])
        for place, layer in enumerate(layers):
            for call in layer.calls:
                call.replace_input_with(first_table, table)
                call.update_kwarg("layer", place)
        groups.append(
            CacheGroup(kind="window", input=table.name, window=window)
            if window
            else CacheGroup(kind="full", input=table.name)
        )
    return groups + [group for group in plain if group["kind"] == "recurrent"]


def _layers_by_window(graph: Graph, max_model_len: int) -> dict[int, list[_Layer]]:
    """Full attention has the window 0, and goes first."""
    by_values = defaultdict[fx.Node, list[fx.Node]](list)
    for call in graph.calls(*PAGED_ATTENTIONS):
        by_values[arguments_of(call)["v"]].append(call)
    by_window = defaultdict[int, list[_Layer]](list)
    for values, calls in by_values.items():
        window = max(_reach(call, max_model_len) for call in calls)
        by_window[window % max_model_len].append(_Layer(calls, width_of(values)))
    return dict(sorted(by_window.items()))


def _reach(call: fx.Node, max_model_len: int) -> int:
    """A token in a chunk sees no further back than a window of that size would."""
    op = arguments_of(call)
    return int(min(filter(None, (op["window"], op.get("chunk"), max_model_len))))


def _best_packing(by_window: Mapping[int, list[_Layer]]) -> list[tuple[int, list[_Layer]]]:
    """The fewest groups that pad no window's layers by much, or else the least padding."""
    widths = {window: [layer.width for layer in layers] for window, layers in by_window.items()}
    widest = max(map(max, widths.values()))
    sizes = {size for each in widths.values() for size in accumulate(each) if size >= widest}
    packings = {size: p for size in sizes if len(p := _packed(by_window, size)) <= MAX_GROUPS}
    if not packings:
        return [(0, [layer for layers in by_window.values() for layer in layers])]

    def padding(size: int) -> float:
        groups = Counter(window for window, _ in packings[size])
        return max(_PADDING, *(size * groups[window] / sum(widths[window]) for window in widths))

    return packings[min(packings, key=lambda size: (padding(size), len(packings[size]), size))]


def _packed(by_window: Mapping[int, list[_Layer]], size: int) -> list[tuple[int, list[_Layer]]]:
    groups: list[tuple[int, list[_Layer]]] = []
    for window, layers in by_window.items():
        room = 0
        for layer in layers:
            if layer.width > room:
                groups.append((window, []))
                room = size
            groups[-1][1].append(layer)
            room -= layer.width
    return groups
