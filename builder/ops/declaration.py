"""How an op is declared. Capture, the passes and the targets read its traits from here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

NAMESPACE = "aotpack"

PRIMITIVES = (
    *("pointwise", "to_float", "reduce_runs", "take_columns", "join_columns"),
    *("top_k", "gather_runs", "select_rows", "regroup"),
)

Body = Callable[..., Any]


@dataclass
class Op:
    body: Body  # a plain function, which autograd can follow
    rows_from: str = "x"  # the argument, unless a constant, with as many rows as the result
    row_wise: bool = False  # each row depends only on the same row of its float operands
    # The op treats each run of this many columns of x apart from the others, and alike, so shards
    # may divide x between runs. It is a number, or the argument whose value or length gives it.
    span: int | str | None = None
    commutative: bool = False  # in x and other
    any_float: bool = False  # calibration may give it bfloat16 operands
    matrices: tuple[str, ...] = ()  # the arguments that are a `Matrix`, and so get quantized
    state_shape: Callable[..., tuple[int, ...]] | None = None  # for one request, by its arguments
    captures: Any = None  # the ATen op of x alone that it stands for
    decomposition: Body | None = None
    parts: tuple[str, ...] = ()  # the ops that a target needs for the decomposition
    refusal_note: str = ""  # follows the op's name, when a target that lacks it refuses a model
    is_internal: bool = False


OPS: dict[str, Op] = {}


def custom_op(
    mutates: tuple[str, ...] = (), fake: Body | None = None, plain: bool = False, **traits: Any
) -> Callable[[Body], Callable[..., Tensor]]:
    """Declares an op that any target may meet. `traits` are fields of `Op`.

    `fake` gives the result's shape, where the body cannot run on tensors with no data. A `plain`
    body is made of what the primitives express, and so is the op's decomposition too.
    """

    def declare(body: Body) -> Callable[..., Tensor]:
        op = torch.library.custom_op(f"{NAMESPACE}::{body.__name__}", body, mutates_args=mutates)
        op.register_fake(fake or body)
        OPS[body.__name__] = Op(body, **traits)
        if plain:
            decomposes(op)(body)
        return op

    return declare


def internal_op(**traits: Any) -> Callable[[Body], Body]:
    """Declares an op that only a target's own passes make, such as a fused one. Its body may
    return a list, from which `result` picks."""

    def declare(body: Body) -> Body:
        OPS[body.__name__] = Op(body, is_internal=True, **traits)
        return body

    return declare


def decomposes(op: Any, into: tuple[str, ...] = PRIMITIVES) -> Callable[[Body], None]:
    """The function takes the op's place on a target that has no lowering for it, and has the ops
    `into`. It is flattened as a model is, so it may call torch's functions as well as ours."""

    def declare(decomposition: Body) -> None:
        OPS[op._name].decomposition, OPS[op._name].parts = decomposition, into

    return declare


def by_keyword(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """All the arguments of a call of one of torch's ops, or of ours."""
    schema = op._schema.arguments
    given = dict(zip((x.name for x in schema), args, strict=False), **kwargs)
    return {x.name: given.get(x.name, x.default_value) for x in schema}


def like_first(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty(x.shape)
