"""The ops that any layer falls through to, and that the others decompose into.

Everything is a float: a truth value is 0 or 1, and an index is a whole number. So a target keeps
them in float32, whatever its activations are. An operand that may be a constant is then a vector.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from aotpack.builder.ops.declaration import custom_op

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "neg": torch.neg,
    "abs": torch.abs,
    "floor": torch.floor,
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "log": torch.log,
    "sin": torch.sin,
    "cos": torch.cos,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "pow": torch.pow,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "less": lambda x, y: (x < y).float(),
    "less_equal": lambda x, y: (x <= y).float(),
    "equal": lambda x, y: (x == y).float(),
    "where": lambda x, y, z: torch.where(x != 0, y, z),
}
REDUCTIONS: dict[str, Callable[..., Tensor]] = {"sum": torch.sum, "max": torch.amax}


@custom_op(row_wise=True)
def pointwise(function: str, x: Tensor, y: Tensor | None = None, z: Tensor | None = None) -> Tensor:
    """One of `FUNCTIONS`. Each operand is as wide as the result, or 1 wide. Any but one of them
    may be a constant, which holds for every row."""
    return FUNCTIONS[function](*(operand for operand in (x, y, z) if operand is not None))


@custom_op()
def to_float(x: Tensor) -> Tensor:
    """Of an input's integers, such as positions."""
    return x.float()


@custom_op(row_wise=True)
def reduce_runs(x: Tensor, run: int, kind: str) -> Tensor:
    """One column for each `run` adjacent ones, by one of `REDUCTIONS`."""
    return REDUCTIONS[kind](x.unflatten(1, (-1, run)), dim=2)


@custom_op(row_wise=True)
def take_columns(x: Tensor, sources: list[int]) -> Tensor:
    """Column i is column sources[i] of x."""
    return x[:, sources]


@custom_op(row_wise=True)
def join_columns(x: Tensor, other: Tensor) -> Tensor:
    return torch.cat([x, other], dim=1)


@custom_op(row_wise=True)
def top_k(x: Tensor, run: int, count: int) -> Tensor:
    """For each `run` adjacent columns, where in the run its `count` largest are, largest first.

    Of equal values the earlier comes first. Whatever a NaN does to the order, no place comes twice.
    """
    order = torch.unflatten(x, 1, (-1, run)).argsort(dim=2, descending=True, stable=True)
    return order[:, :, :count].flatten(1).float()


@custom_op(rows_from="indices", row_wise=True)
def gather_runs(x: Tensor, indices: Tensor, run: int) -> Tensor:
    """For each index, that run of `run` columns of the same row of x, or the nearest that there is.

    A constant x is a table with `run` numbers in each entry.
    """
    runs = torch.unflatten(x, -1, (-1, run))
    places = indices.long().clamp(0, runs.shape[-2] - 1)
    if x.ndim == 1:
        return runs[places].flatten(1)
    return runs.gather(1, places[:, :, None].expand(-1, -1, run)).flatten(1)
