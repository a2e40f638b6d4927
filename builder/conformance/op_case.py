"""What an op's case is made with."""

import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.fx import Node

from aotpack.builder.graph import Graph, Rows, Value
from aotpack.builder.weights import Matrix, Weight

Inputs = dict[str, Tensor]
CACHE_TOKENS = 4096
ROW_COUNTS = (1, 2, 5, 13, 103)


class OpCase:
    """`steps(block_size)` gives the inputs of each call. Calls share the cache and the state."""

    def __init__(self, name: str, weights: str) -> None:
        self.name = name
        self.graph = Graph()
        self._format = weights
        self._random = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        self._makers: dict[str, Callable[[int], Tensor]] = {}
        self.steps: Callable[[int], list[Inputs]] = lambda _: list(map(self.draw, ROW_COUNTS))

    def draw(self, rows: int) -> Inputs:
        return {name: make(rows) for name, make in self._makers.items()}

    def draw_steps(self, steps: Sequence[Mapping[int, int]], **tables: Tensor) -> list[Inputs]:
        """A step maps a request to its number of new tokens. A table has a row for each request."""
        lengths, calls = Counter[int](), []
        for step in steps:
            lengths.update(step)
            inputs = {name: table[list(step)] for name, table in tables.items()}
            inputs["query_starts"] = column([0, *accumulate(step.values())])
            inputs["context_lengths"] = column([lengths[request] for request in step])
            calls.append(self.draw(sum(step.values())) | inputs)
        return calls

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random)

    def floats(self, name: str, width: int, multiple: int = 1, spread: float = 1) -> Node:
        self._makers[name] = lambda rows: self.normal(rows * multiple, width) * spread
        return self.graph.add_input(name, Value(Rows("tokens", multiple), width))

    def integers(self, name: str, width: int, limit: int | None, size: str = "tokens") -> Node:
        """Below `limit`, or below the number of tokens."""

        def make(rows: int) -> Tensor:
            shape = (rows if size == "tokens" else (rows + 1) // 2, width)
            return torch.randint(limit or rows, shape, generator=self._random, dtype=torch.int32)

        self._makers[name] = make
        return self.graph.add_input(name, Value(Rows(size), width, "int32"))

    def weight(self, *shape: int) -> Weight:
        return Weight.of(f"{self.name}.{len(self.graph.nodes)}.{shape}", self.normal(*shape))

    def matrix(self, outputs: int, inputs: int) -> Matrix:
        name = f"{self.name}.{len(self.graph.nodes)}.{outputs}x{inputs}"
        return Matrix((Weight.of(name, self.normal(outputs, inputs) / inputs**0.5),), self._format)

    def linear(self, x: Node, outputs: int, inputs: int, bias: bool, op: str = "linear") -> Node:
        weights = {
            "weight": self.matrix(outputs, inputs),
            "bias": self.weight(outputs) if bias else None,
        }
        return self.graph.add_op(op, outputs, x=x, **weights)


def column(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)[:, None]
