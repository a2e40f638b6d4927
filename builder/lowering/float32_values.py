"""Which values must stay float32 on a device whose activations have 16 bits."""

from torch.fx import Node

from aotpack.builder.graph import Graph

# These hold positions, indices, scores and statistics, which 16 bits would round or overflow.
_ALWAYS = ("pointwise", "to_float", "reduce_runs", "top_k", "gather_runs")
_ARITHMETIC = ("add", "mul", "activation", "softplus", "clamp")
_MOVES = ("columns", "take_columns", "join_columns", "select_rows", "regroup")


def float32_values(graph: Graph) -> set[Node]:
    """The primitives, and the chains of light ops that lead from one or to one.

    A position plus a constant is of the first kind, and the squares of a norm of the second.
    """
    light = graph.calls(*_ARITHMETIC, *_MOVES)
    after, before = set(graph.calls(*_ALWAYS)), set(graph.calls(*_ALWAYS))
    for node in light:
        if not after.isdisjoint(node.all_input_nodes):
            after.add(node)
    for node in reversed(light):
        if not before.isdisjoint(node.users):
            before.add(node)
    return after | before
