"""The forms of rounded matrix that a target may ask for, in place of the plain one."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from aotpack.builder.graph import (
    Graph,
    arguments_of,
    matrix_of,
    op_name,
    span_of,
    weight_of,
    width_of,
)
from aotpack.builder.ops import NORMS, OPS
from aotpack.builder.quantization.formats import FLOAT_FORMATS
from aotpack.builder.quantization.rotation import quieting
from aotpack.builder.weights import Matrix, Weight
from aotpack.runtime.package import Package


@dataclass(frozen=True)
class Forms:
    centered_int4: bool = False  # for linear layers
    rotated_for: Container[str] = ()  # the ops that take rotated matrices

    @classmethod
    def of(cls, package: Package) -> Self:
        """As it was built, whatever its target and the plugins ask for today."""
        rotated, present = ops_marked("rotated", package), dict(_arguments(package))
        # An op that the package lacks was decomposed, and its matrices went to its parts.
        decomposed = {x for x, op in OPS.items() if x not in present and rotated & set(op.parts)}
        return cls(bool(ops_marked("centered", package)), rotated | decomposed)

    def apply(self, graphs: Mapping[str, Graph]) -> None:
        """Every op that reads a matrix must take its form: verification gives transformers one
        rounding."""
        nodes = [node for graph in graphs.values() for node in graph.weights()]
        readers: dict[object, set[str]] = {}
        for node in nodes:
            readers.setdefault(weight_of(node), set()).update(str(op_name(x)) for x in node.users)
        # Made once for each matrix, so that a tied one stays equal to itself, and is stored once.
        factors = {
            matrix: _quieting(norm, is_embedding="embedding" in readers[matrix])
            for matrix, norm in _norm_weights(graphs)
        }
        for node in nodes:
            matrix = weight_of(node)
            if isinstance(matrix, Matrix) and matrix.format not in FLOAT_FORMATS:
                ops = readers[matrix]
                node.meta["weight"] = replace(
                    matrix,
                    centered=self.centered_int4 and matrix.format == "int4" and ops == {"linear"},
                    rotated=all(op in self.rotated_for for op in ops),
                    quieting=factors.get(matrix),
                )


def _quieting(norm: Weight, is_embedding: bool) -> Weight:
    name = f"smoothing({norm.name})"
    return Weight(name, norm.shape, lambda: quieting(norm.values(), is_embedding))


def _norm_weights(graphs: Mapping[str, Graph]) -> Iterator[tuple[Matrix, Weight]]:
    for linear in (node for graph in graphs.values() for node in graph.calls("linear")):
        x = arguments_of(linear)["x"]
        if op_name(x) in NORMS and span_of(x) == width_of(x):
            yield matrix_of(linear), weight_of(arguments_of(x)["weight"])


def ops_marked(mark: str, package: Package) -> set[str]:
    """The package's ops with a matrix that is "calibrated", "centered", "kept" or "rotated"."""
    return {op for op, argument in _arguments(package) if mark in argument}


def _arguments(package: Package) -> Iterator[tuple[str, dict[str, Any]]]:
    for name in package.manifest["programs"]:
        for node in package.json(f"graphs/{name}.json")["nodes"]:
            yield from ((node["op"], x) for x in node["arguments"].values() if isinstance(x, dict))
