"""Joins each chain of elementwise ops into one loop, so that its inner values stay in registers."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from aotpack.builder.graph import Graph, arguments_of, op_name, width_of
from aotpack.builder.ops import OPS, internal_op

ELEMENTWISE = ("pointwise", "to_float", "add", "mul", "activation", "softplus", "clamp")
_OPERAND_NAMES = ("x", "other", "y", "z")


@dataclass(frozen=True)
class Step:
    """One op of a loop. A loop's values are numbered: its operands, then each step's result."""

    op: str
    operands: Mapping[str, int]
    settings: Mapping[str, Any]

    @classmethod
    def of(cls, op: str, arguments: Mapping[str, Any], values: Sequence[Node]) -> "Step":
        operands = {name: values.index(x) for name, x in operands_among(arguments).items()}
        return cls(op, operands, {name: x for name, x in arguments.items() if name not in operands})


def operands_among(arguments: Mapping[str, Any]) -> dict[str, Node]:
    """In the order that the op takes them."""
    return {name: arguments[name] for name in _OPERAND_NAMES if arguments.get(name)}


@internal_op()
def pointwise_loop(x: Tensor, others: list[Tensor], steps: list[Step], width: int) -> Tensor:
    """The last step's result. Each operand is `width` wide or 1 wide, and may be a constant."""
    values = [each.reshape(-1, each.shape[-1]).expand(-1, width) for each in (x, *others)]
    for step in steps:
        operands = {name: values[number] for name, number in step.operands.items()}
        values.append(OPS[step.op].body(**operands, **step.settings))
    return values[-1]


def fuse_loops(graph: Graph, keep: Container[str] = ()) -> None:
    """Ops in `keep` join no loop. Going backwards finds each chain from its result."""
    fused: set[Node] = set()
    for last in reversed(graph.calls(*ELEMENTWISE)):
        if last in fused or op_name(last) in keep:
            continue
        chain = _chain_ending_at(last, keep)
        fused.update(chain)
        if len(chain) > 1 or any(_is_broadcast(x, keep) for x in last.all_input_nodes):
            with graph.inserting_before(last):
                last.replace_all_uses_with(_loop_of(graph, chain, keep))
            for node in reversed(chain):
                graph.erase_node(node)
    graph.prune()


def _is_broadcast(node: Node, keep: Container[str]) -> bool:
    is_take = op_name(node) == "take_columns" and "take_columns" not in keep
    return is_take and len(set(arguments_of(node)["sources"])) == 1


def _chain_ending_at(last: Node, keep: Container[str]) -> list[Node]:
    """`last`, and the ops before it that nothing else reads, in order."""
    chain, candidates = [last], set(last.all_input_nodes)
    while candidates:
        node = max(candidates)  # the latest, so that each of its readers is already decided
        candidates.remove(node)
        is_elementwise = op_name(node) in ELEMENTWISE and op_name(node) not in keep
        widens = _is_broadcast(node, keep) and width_of(arguments_of(node)["x"]) == 1
        if (is_elementwise or widens) and all(user in chain for user in node.users):
            chain.append(node)
            candidates.update(node.all_input_nodes)
    return chain[::-1]


def _loop_of(graph: Graph, chain: list[Node], keep: Container[str]) -> Node:
    def read(operand: Node) -> Node:
        """A broadcast is no step: its readers take the one column, which the loop repeats."""
        if not _is_broadcast(operand, keep):
            return operand
        take = arguments_of(operand)
        column = take["sources"][0]
        return read(graph.add_columns(take["x"], column, column + 1))

    calls = {node: arguments_of(node) for node in chain if op_name(node) in ELEMENTWISE}
    for arguments in calls.values():
        arguments |= {name: read(x) for name, x in operands_among(arguments).items()}
    all_read = (x for arguments in calls.values() for x in operands_among(arguments).values())
    x, *others = dict.fromkeys(x for x in all_read if x not in calls)
    values = [x, *others, *calls]
    steps = [Step.of(str(op_name(node)), arguments, values) for node, arguments in calls.items()]
    width = width_of(chain[-1])
    loop = graph.add_op("pointwise_loop", width, x=x, others=others, steps=steps, width=width)
    has_primitive = any(op_name(node) in ("pointwise", "to_float") for node in chain) or any(
        _is_broadcast(operand, keep) for node in chain for operand in node.all_input_nodes
    )
    loop.meta["label"] = "pointwise" if has_primitive else "+".join(sorted({s.op for s in steps}))
    return loop
