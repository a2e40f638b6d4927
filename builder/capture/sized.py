"""Numbers and tensors that depend on how many tokens there are, and on no input's values.

To the model, a step's tokens are one whole text. So `arange(tokens)` is their positions, and a
tensor of [tokens, tokens] is a mask or a bias for attention.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map

from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.weights import Weight


@dataclass(frozen=True, eq=False)
class Size:
    symbolic: Any

    def in_example(self) -> int:
        return in_example(self.symbolic)


@dataclass(frozen=True, eq=False)
class Sized:
    """An exported op that has not been run, and its operands."""

    node: fx.Node
    args: Any
    kwargs: Any

    @property
    def example(self) -> Any:
        return self.node.meta["val"]

    @property
    def tensor_operands(self) -> list[Any]:
        operands = tree_leaves((self.args, self.kwargs))
        return [x for x in operands if isinstance(x, Sized | Weight)]


def at_length(value: Any, length: int) -> Any:
    """What it is in a text of that many tokens."""
    known: dict[Sized, Any] = {}

    def evaluate(x: Any) -> Any:
        if isinstance(x, Weight):
            return x.computable()
        if isinstance(x, Size):
            expression = x.symbolic.node.expr
            number = expression.subs(dict.fromkeys(expression.free_symbols, length))
            return int(number) if isinstance(x.symbolic, torch.SymInt) else float(number)
        if not isinstance(x, Sized):
            return x
        if x not in known:
            args, kwargs = tree_map(evaluate, (x.args, x.kwargs))
            known[x] = x.node.target(*args, **kwargs)  # type: ignore[operator]
        return known[x]

    return evaluate(value)


def in_example(size: int | torch.SymInt) -> int:
    if isinstance(size, int):
        return size
    if size.node.hint is None:
        raise UnsupportedModelError("the shape of its result depends on its input's values")
    return int(size.node.hint)
