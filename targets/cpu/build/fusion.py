"""Moves small ops into their neighbours, where the values are still in cache."""

from torch.fx import Node

from aotpack.builder.graph import Graph, arguments_of, op_name, width_of
from aotpack.builder.ops import ATTENTIONS, NORMS
from aotpack.builder.passes.epilogues import EPILOGUES, LINEAR
from aotpack.builder.passes.patterns import Call, Var, rule


@rule(Call(LINEAR, x=Call(*NORMS, name="norm")))
def _norm(graph: Graph, node: Node, norm: Node) -> Node | None:
    """A norm runs within its first reader, in the pass that quantizes that layer's input."""
    if node is not min(norm.users) or node.kwargs["residual"] is norm:
        return None
    settings = arguments_of(norm)
    arguments = arguments_of(node) | {"x": settings.pop("x"), "norm": settings}
    fused = graph.add_op("linear_with_norm", width_of(node), **arguments)
    product, normed = graph.add_results(fused, width_of(node), width_of(norm))
    norm.replace_all_uses_with(normed)
    return product


def _rotated(name: str) -> Call:
    return Call("apply_rotary_emb", x=Var(name), table=Var("table"), head_dim=Var("head_dim"))


@rule(Call(*ATTENTIONS, q=_rotated("q"), k=_rotated("k"), head_dim=Var("head_dim")))
def _rotary(graph: Graph, node: Node, q: Node, k: Node, table: Node, head_dim: int) -> Node:
    arguments = arguments_of(node) | {"q": q, "k": k, "rotary_table": table}
    return graph.add_op(f"{op_name(node)}_with_rotary", width_of(node), **arguments)


FUSIONS = (*EPILOGUES, _norm, _rotary)
