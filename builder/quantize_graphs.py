"""Gives each matrix of a model its format."""

from collections.abc import Mapping

from aotpack.builder.graph import Graph, weight_of
from aotpack.builder.passes import is_router
from aotpack.builder.progress import Progress
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.weights import Matrix


def quantize_graphs(
    graphs: Mapping[str, Graph], checkpoint: Checkpoint, weight_format: str, progress: Progress
) -> None:
    """A matrix that the model computes from its parameters stays float32: verification could not
    hand the source model its rounded form. So does a router's, which is small, and where a little
    error picks another expert.
    """
    for graph in graphs.values():
        for node in graph.weights():
            matrix = weight_of(node)
            if not isinstance(matrix, Matrix) or any(map(is_router, node.users)):
                continue
            if all(part.parameter for part in matrix.parts):
                parts = tuple(map(checkpoint.original, matrix.parts))
                node.meta["weight"] = Matrix(parts, weight_format)
