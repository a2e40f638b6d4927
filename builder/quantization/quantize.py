"""Gives each matrix of a model its format."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from torch import fx

from aotpack.builder.graph import Graph, arguments_of, weight_of
from aotpack.builder.passes.simplify import is_router
from aotpack.builder.progress import Progress
from aotpack.builder.quantization.calibration.calibrate import calibrate
from aotpack.builder.quantization.formats import INT4_SCALE_RANGE, INT4_TOP, row_chunks
from aotpack.builder.quantization.forms import Forms
from aotpack.builder.quantization.rotation import rotate
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.weights import Matrix


def quantize_graphs(
    graphs: Mapping[str, Graph],
    checkpoint: Checkpoint,
    weight_format: str,
    progress: Progress,
    forms: Forms,
    calibrating: bool = True,
) -> None:
    assign_formats(graphs, checkpoint, weight_format)
    forms.apply(graphs)
    if weight_format != "int4":
        return
    if checkpoint.quantization:
        progress.stage(f"Comparing the levels of {checkpoint.quantization} with int4's")
        if _keep_levels(graphs):
            return
        merged = ", with the adapter merged," if checkpoint.lora else ""
        progress.warn(
            f"The {checkpoint.quantization} weights{merged} do not lie on int4's levels, so they "
            "are rounded a second time. The loss that the build reports is that rounding's, and "
            "--weights int8 loses far less."
        )
    _widen(graphs, {matrix for matrix in _int4_matrices(graphs) if _overflows(matrix)})
    if calibrating:
        calibrate(graphs, checkpoint, progress)


def assign_formats(graphs: Mapping[str, Graph], checkpoint: Checkpoint, weight_format: str) -> None:
    """The part that needs no weight's values.

    A matrix that the model computes, or keeps in a buffer, stays float32: verification could not
    hand the source model its rounded form. So does a router's, which is small, and where a little
    error picks another expert.
    """
    parameters = dict(checkpoint.skeleton.named_parameters(remove_duplicate=False))
    for node in (node for graph in graphs.values() for node in graph.weights()):
        if _is_rounded(node, parameters):
            parts = tuple(map(checkpoint.original, weight_of(node).parts))
            node.meta["weight"] = Matrix(parts, weight_format)
    if weight_format == "int4":
        _widen(graphs, _unfit_for_int4(graphs, checkpoint) & _int4_matrices(graphs))


def _is_rounded(node: fx.Node, parameters: Container[str]) -> bool:
    matrix = weight_of(node)
    if not isinstance(matrix, Matrix) or any(map(is_router, node.users)):
        return False
    return all(part.parameter in parameters for part in matrix.parts)


def _int4_matrices(graphs: Mapping[str, Graph]) -> set[Matrix]:
    weights = (weight_of(node) for graph in graphs.values() for node in graph.weights())
    return {weight for weight in weights if isinstance(weight, Matrix) and weight.format == "int4"}


def _keep_levels(graphs: Mapping[str, Graph]) -> bool:
    """All of the checkpoint's or none, since calibration rescales a layer's neighbours too.

    What the checkpoint left wider than 4 bits becomes int8.
    """
    kept = set()
    for matrix in _int4_matrices(graphs):
        grids = [grid for part in matrix.parts if (grid := part.grid())]
        if not all(grid.fits_int4(matrix.centered) for grid in grids):
            return False
        if len(grids) == len(matrix.parts):
            kept.add(matrix)
    if kept:
        _widen(graphs, _int4_matrices(graphs) - kept)
        _change(graphs, kept, kept=True, rotated=False)
    return bool(kept)


def _widen(graphs: Mapping[str, Graph], matrices: Container[object]) -> None:
    _change(graphs, matrices, format="int8", centered=False)


def _change(graphs: Mapping[str, Graph], matrices: Container[object], **changes: Any) -> None:
    for node in (node for graph in graphs.values() for node in graph.weights()):
        if weight_of(node) in matrices:
            node.meta["weight"] = replace(weight_of(node), **changes)


def _unfit_for_int4(graphs: Mapping[str, Graph], checkpoint: Checkpoint) -> set[object]:
    """A vision tower, which is not calibrated, and the LM head, whose error no later layer can
    compensate for."""
    nodes = list(graphs["vision"].weights()) if "vision" in graphs else []
    if not checkpoint.pooling:
        nodes.append(arguments_of(graphs["decoder"].calls("linear")[-1])["weight"])
    return set(map(weight_of, nodes))


def _overflows(matrix: Matrix) -> bool:
    """A rotation can gather a row into one weight. It can also spread a huge weight over its row,
    where it would fit, and drown the others."""
    limit = INT4_SCALE_RANGE[1] * INT4_TOP / 2
    for values in (part.read().reshape(-1, matrix.shape[1]) for part in matrix.parts):
        for chunk in (values[rows].float() for rows in row_chunks(*values.shape)):
            if chunk.abs().max() > limit or (matrix.rotated and rotate(chunk).abs().max() > limit):
                return True
    return False
