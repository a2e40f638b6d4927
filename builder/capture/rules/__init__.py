"""How each exported op that reads an input becomes ops of the graph.

A rule takes the graph, the op's `Result` and then the op's own arguments. It may return
NotImplemented. An op with no rule is rewritten in simpler ones: see compositions.py.
"""

from typing import Any

from aotpack.builder.capture.layout import Result
from aotpack.builder.capture.rules import custom_ops, matrices, moves, pointwise, runs
from aotpack.builder.capture.rules.moves import moves_elements as moves_elements
from aotpack.builder.capture.rules.token_axis import makes_constant as makes_constant
from aotpack.builder.graph import Graph

_RULES = moves.RULES | pointwise.RULES | runs.RULES | matrices.RULES | custom_ops.RULES


def apply(graph: Graph, op: Any, result: Result, operands: Any, examples: Any) -> Any:
    """Each of the last two is a pair of args and kwargs."""
    if moves.keeps_values(op, result, *examples[0]):
        return operands[0][0]
    rule = (
        custom_ops.find_rule(op, operands)
        or moves.find_rule(op)
        or _RULES.get(op)
        or _RULES.get(getattr(op, "overloadpacket", None))
    )
    return rule(graph, result, *operands[0], **operands[1]) if rule else NotImplemented
