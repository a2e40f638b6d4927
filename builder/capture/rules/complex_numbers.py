"""Rules for complex tensors, with which some models rotate their heads."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from aotpack.builder.capture.layout import Layout, Result, rearranged
from aotpack.builder.capture.rules import moves, pointwise
from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import Graph

aten = torch.ops.aten


@dataclass(frozen=True)
class Complex:
    real: Layout
    imaginary: Layout


def is_involved(result: Result, args: Any) -> bool:
    return result.dtype.is_complex or any(isinstance(x, Complex) for x in args)


def translate(graph: Graph, op: Any, result: Result, x: Any, *args: Any, **kwargs: Any) -> Any:
    packet, apply = getattr(op, "overloadpacket", None), partial(pointwise.apply, graph)
    if packet is aten.complex:
        return Complex(x, args[0])
    if packet is aten.polar:
        return Complex(*(apply("mul", x, apply(part, args[0])) for part in ("cos", "sin")))
    if packet is aten.view_as_complex:
        return Complex(x.viewed(x.indices[..., 0]), x.viewed(x.indices[..., 1]))
    if isinstance(x, Complex):
        a, b = x.real, x.imaginary
        if packet is aten.view_as_real:
            return rearranged(graph, torch.stack, ([a, b], -1), {})
        if packet in moves.CASTS and result.dtype.is_complex:
            return x
        if moves.moves_elements(op):
            return Complex(*(rearranged(graph, op, (part, *args), kwargs) for part in (a, b)))
        if packet is aten.mul and isinstance(args[0], float):
            return Complex(apply("mul", a, args[0]), apply("mul", b, args[0]))
        if packet is aten.mul and isinstance(args[0], Complex):
            c, d = args[0].real, args[0].imaginary
            real = apply("sub", apply("mul", a, c), apply("mul", b, d))
            return Complex(real, apply("add", apply("mul", a, d), apply("mul", b, c)))
    raise UnsupportedModelError(f"it uses {op} on complex numbers")
