"""Joins the ops for which ONNX Runtime has one kernel."""

from torch.fx import Node

from aotpack.builder.graph import Graph, arguments_of, span_of, width_of
from aotpack.builder.lowering.float32_values import float32_values
from aotpack.builder.ops import NORMS
from aotpack.builder.passes.patterns import Call, Var, rule


@rule(Call(*NORMS, x=Call("add", name="add")))
def _add_and_norm(graph: Graph, node: Node, add: Node) -> Node | None:
    if span_of(node) != width_of(node) or arguments_of(add)["other"].op == "get_attr":
        return None
    if float32_values(graph).issuperset(add.all_input_nodes):  # the kernel would narrow their sum
        return None
    norm = {name: value for name, value in node.kwargs.items() if name != "x"}
    # It takes the sum's place, as others may read the sum before the norm does.
    for weight in node.all_input_nodes:
        if weight.op == "get_attr" and weight > add:
            add.prepend(weight)
    with graph.inserting_before(add):
        fused = graph.add_op("add_with_norm", width_of(add), **add.kwargs, norm=norm)
        total, normed = graph.add_results(fused, width_of(add), width_of(add))
    add.replace_all_uses_with(total)
    return normed


@rule(Call("apply_rotary_emb", x=Call("rms_norm", name="norm", single_use=True)))
def _norm_and_rotary(graph: Graph, node: Node, norm: Node) -> Node | None:
    if span_of(norm) != span_of(node):
        return None
    table = node.kwargs["table"]
    return graph.add_op("rms_norm_with_rotary", width_of(node), **norm.kwargs, table=table)


@rule(Call("mul", x=Var("x"), other=Call("take_columns", x=Var("column"))))
def _broadcast_product(graph: Graph, node: Node, x: Node, column: Node) -> Node | None:
    """Mul broadcasts a column by itself."""
    if width_of(column) > 1:
        return None
    return graph.add_op("pointwise", width_of(node), function="mul", x=x, y=column, z=None)


FUSIONS = (_add_and_norm, _norm_and_rotary, _broadcast_product)
