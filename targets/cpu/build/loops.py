"""Writes elementwise ops as vectorised C loops over the functions in native/pointwise.h."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from aotpack.builder.graph import op_name, width_of
from aotpack.builder.ops import ACTIVATIONS, FUNCTIONS
from aotpack.targets.cpu.build.emitter import Emitter, Place, float_literal, row_length
from aotpack.targets.cpu.build.loop_fusion import ELEMENTWISE, Step, operands_among

_FUNCTIONS = {name: f"vector_{name}" for name in FUNCTIONS}
_ACTIVATIONS = {kind: kind.upper() for kind in ACTIVATIONS}


class _Operand(NamedTuple):
    place: Place
    is_broadcast: bool = False  # its one column stands for all


def pointwise_loop(
    c: Emitter, node: Node, x: Node, others: list[Node], steps: list[Step], width: int
) -> None:
    operands = [_Operand(c.view(each), row_length(each) < width) for each in (x, *others)]
    _launch(c, node, operands, steps)


def _lone_op(c: Emitter, node: Node, **arguments: Any) -> None:
    x, *others = operands_among(arguments).values()
    step = Step.of(str(op_name(node)), arguments, [x, *others])
    pointwise_loop(c, node, x, others, [step], width_of(node))


def _gated_activation(c: Emitter, node: Node, x: Node, kind: str) -> None:
    gate, up = c.view(x), c.view(x).shifted(width_of(node))
    steps = [Step("activation", {"x": 0}, {"kind": kind}), Step("mul", {"x": 2, "other": 1}, {})]
    _launch(c, node, [_Operand(gate), _Operand(up)], steps)


def _launch(c: Emitter, node: Node, operands: Sequence[_Operand], steps: Sequence[Step]) -> None:
    """The function is named after its text, which has no size or address. So layers share it."""
    body = "\n".join(f"  {line}" for line in _body(operands, steps))
    name = f"loop_{hashlib.sha256(body.encode()).hexdigest()[:12]}"
    c.definitions.append('#include "pointwise.h"\n')
    c.definitions.append(f"static void {name}(const void *job, size_t row) {{\n{body}\n}}\n")
    views = f"(View[]){{{', '.join(str(operand.place) for operand in operands)}}}"
    c.launch(node, "pointwise", "Pointwise", width=width_of(node), operands=views, compute_row=name)


def _body(operands: Sequence[_Operand], steps: Sequence[Step]) -> list[str]:
    """What is the same in every column, such as a norm's scale, is computed before the loop."""
    before, inside, varying = list[str](), list[str](), set[int]()
    for number, operand in enumerate(operands):
        row = f"row_of(op->operands[{number}], row)"
        if operand.is_broadcast:
            before.append(f"Floats v{number} = *{row};")
        else:
            before.append(f"const float *in{number} = {row};")
            inside.append(f"Floats v{number} = load_columns(in{number} + i, width - i);")
            varying.add(number)
    for number, step in enumerate(steps, start=len(operands)):
        if varying.intersection(step.operands.values()):
            varying.add(number)
        (inside if number in varying else before).append(f"Floats v{number} = {_call(step)};")
    return [
        "const Pointwise *op = job;",
        "const size_t width = op->width;",
        "float *out = row_of(op->out, row);",
        *before,
        "for (size_t i = 0; i < width; i += LANES) {",
        *(f"  {line}" for line in inside),
        f"  store_columns(out + i, v{len(operands) + len(steps) - 1}, width - i);",
        "}",
    ]


def _call(step: Step) -> str:
    function, arguments = f"vector_{step.op}", [f"v{number}" for number in step.operands.values()]
    match step.op:
        case "pointwise":
            function = _FUNCTIONS[step.settings["function"]]
        case "activation":
            arguments.append(_ACTIVATIONS[step.settings["kind"]])
        case "clamp":
            arguments += [float_literal(step.settings[bound]) for bound in ("low", "high")]
    return f"{function}({', '.join(arguments)})"


LOWERINGS: dict[str, Callable[..., None]] = {
    "gated_activation": _gated_activation,
}
LOWERINGS |= dict.fromkeys(ELEMENTWISE, _lone_op)
