"""Scales a linear layer's columns, and folds the inverse into what feeds it, as in AWQ."""

from collections.abc import Container
from dataclasses import replace

import torch
from torch import Tensor, fx

from aotpack.builder.graph import (
    Graph,
    arguments_of,
    matrix_of,
    op_name,
    set_matrix,
    span_of,
    weight_of,
    width_of,
)
from aotpack.builder.ops import NORMS
from aotpack.builder.quantization.formats import int4_scales
from aotpack.builder.weights import Matrix, Weight

_WIDEST_FACTOR = 8


def can_smooth(linear: fx.Node, calibrated: Container[fx.Node]) -> bool:
    """Whether its input comes from a norm or a gated layer, and goes nowhere else."""
    x = arguments_of(linear)["x"]
    if len(x.users) > 1:
        return False
    if op_name(x) in NORMS:
        return span_of(x) == width_of(x)
    source = arguments_of(x)["x"] if op_name(x) == "gated_activation" else None
    return source is not None and source in calibrated and len(source.users) == 1


def smoothing_factors(weight: Tensor, importance: Tensor) -> Tensor:
    """What to multiply each column by, so that those that matter get more of a group's range, and
    those with large weights take less of it."""
    return _bounded((importance.log() - _log_powers(weight)) / 4)


def equalizing_factors(weight: Tensor) -> Tensor:
    """For a matrix that will be rotated. All of its columns then share one error, which is least
    if they are of one size."""
    return _bounded(-_log_powers(weight) / 2)


def _log_powers(weight: Tensor) -> Tensor:
    squares = weight.float().square()
    powers = torch.mv(squares.T, 1 / squares.mean(dim=1).clamp_min(1e-30))
    return powers.clamp_min(1e-3 * powers.mean() + 1e-30).log()


def _bounded(logs: Tensor) -> Tensor:
    return (logs - logs.median()).exp().clamp(1 / _WIDEST_FACTOR, _WIDEST_FACTOR)


def divide_input(graph: Graph, linear: fx.Node) -> None:
    """By the factors that its calibrated matrix was multiplied by."""
    x, calibrated = arguments_of(linear)["x"], matrix_of(linear).calibrated
    assert calibrated
    inverses = 1 / calibrated.input_factors
    if op_name(x) == "gated_activation":
        source = arguments_of(x)["x"]
        by_row = torch.cat([torch.ones_like(inverses), inverses])  # the gates stay as they are
        set_matrix(source, _with_rows_multiplied(matrix_of(source), by_row))
        _multiply(graph, source, "bias", by_row)
    else:
        _multiply(graph, x, "weight", inverses)
        _multiply(graph, x, "bias", inverses)


def _multiply(graph: Graph, node: fx.Node, argument: str, factors: Tensor) -> None:
    """In a node of its own, since others may share the weight."""
    if old := arguments_of(node).get(argument):
        weight = Weight.of(weight_of(old).name, weight_of(old).values() * factors)
        with graph.inserting_before(node):
            node.update_kwarg(argument, graph.add_weight(weight))


def _with_rows_multiplied(matrix: Matrix, factors: Tensor) -> Matrix:
    """Only the scales change. Rounding them again adds little to the error of the levels."""
    calibrated = matrix.calibrated
    assert calibrated and calibrated.encoded.scales is not None
    wanted = calibrated.encoded.scales * factors[:, None]
    scales = (
        int4_scales(wanted)
        if matrix.format == "int4"
        else wanted.to(calibrated.encoded.scales.dtype)
    )
    encoded = calibrated.encoded._replace(scales=scales)
    return replace(matrix, calibrated=replace(calibrated, encoded=encoded, output_factors=factors))
