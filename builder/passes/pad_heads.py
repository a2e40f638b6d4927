"""Pads attention's heads to a width that a kernel takes. Zeros in q change no score."""

from torch import fx

from aotpack.builder.graph import Graph, arguments_of, op_name, width_of
from aotpack.builder.passes.patterns import Call, Rule


def pad_heads(attention: Call, multiple: int) -> Rule:
    def replace(graph: Graph, node: fx.Node) -> fx.Node | None:
        arguments = arguments_of(node)
        head_dim = arguments["head_dim"]
        padded = head_dim + -head_dim % multiple
        if padded == head_dim:
            return None
        for name in "kvq":  # with q first, ONNX Runtime's arena can fragment and grow
            arguments[name] = _resize(graph, arguments[name], head_dim, padded, zeros=name == "q")
        arguments["head_dim"] = padded
        attended = graph.add_op(str(op_name(node)), width_of(arguments["q"]), **arguments)
        return _resize(graph, attended, padded, head_dim, zeros=False)

    return Rule(attention, replace)


def _resize(graph: Graph, x: fx.Node, head_dim: int, wanted: int, zeros: bool) -> fx.Node:
    width = width_of(x) // head_dim * wanted
    return graph.add_op("resize_heads", width, x=x, head_dim=head_dim, wanted=wanted, zeros=zeros)
