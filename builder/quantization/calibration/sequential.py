"""Rounds a model's linear layers in order, each compensating for the earlier ones' error.

The text goes through the original model and the rounded one side by side, an op at a time. A layer
is fitted to turn the rounded model's inputs into the original's outputs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, fx

from aotpack.builder.graph import arguments_of, matrix_of, op_name, set_matrix, weight_of
from aotpack.builder.progress import Progress
from aotpack.builder.quantization.calibration.fisher import Sensitivity
from aotpack.builder.quantization.calibration.gptq import Hessian, gptq_round
from aotpack.builder.quantization.calibration.interpreter import Interpreter, Values
from aotpack.builder.quantization.calibration.linalg import FAST, add_gram, product
from aotpack.builder.quantization.calibration.smoothing import (
    can_smooth,
    divide_input,
    equalizing_factors,
    smoothing_factors,
)
from aotpack.builder.quantization.calibration.texts import Texts
from aotpack.builder.quantization.formats import FLOAT_FORMATS, Encoded
from aotpack.builder.quantization.rotation import rotate
from aotpack.builder.weights import Calibrated, Matrix

# The share of the earlier layers' error that a layer compensates for. With all of it, the layer
# overfits the sample, and does no better than with none.
_COMPENSATED = 0.4


def quantize_in_order(
    model: Interpreter,
    linears: Mapping[fx.Node, Sensitivity],
    batches: Sequence[Texts],
    progress: Progress,
) -> None:
    """Gives each of `linears` its calibrated matrix, in the format that it has."""
    original, rounded = ([model.inputs(batch) for batch in batches] for _ in range(2))
    smoothed = [n for n in linears if matrix_of(n).format == "int4" and can_smooth(n, linears)]
    for node in model.calls[: model.calls.index(max(linears)) + 1]:
        if node in linears:
            matrix, weight = matrix_of(node), model.weight(arguments_of(node)["weight"])
            factors = torch.ones(weight.shape[1])
            if matrix.format == "int4":
                token_weights = [_token_weights(x, linears[node].first_token) for x in batches]
                gram, drift = _gram_and_drift(node, weight, original, rounded, token_weights)
                encoded, factors = round_linear(
                    matrix, weight, gram, drift, linears[node].grams, node in smoothed
                )
                del gram, drift
            else:
                encoded = matrix.encoded()
            linears[node].grams.clear()
            encoded = encoded._replace(values=model.store.keep(encoded.values))
            calibrated = Calibrated(encoded, torch.ones(len(weight)), factors)
            set_matrix(node, replace(matrix, calibrated=calibrated))
            progress.advance()
        _advance(model, node, original, rounded)
    for node in smoothed:
        divide_input(model.graph, node)
    model.graph.prune()


def round_linear(
    matrix: Matrix,
    weight: Tensor,
    gram: Tensor,
    drift: Tensor,
    output_grams: Sequence[Tensor],
    smooth: bool,
) -> tuple[Encoded, Tensor]:
    """`weight` in the form of int4 that `matrix` has, and the factors that its columns got."""
    ones = torch.ones(weight.shape[1])
    if not matrix.rotated:
        hessian = Hessian(gram, matrix.centered)
        factors = smoothing_factors(weight, hessian.importance()) if smooth else ones
        return gptq_round(weight, hessian, drift, factors, output_grams), factors
    factors = equalizing_factors(weight) if smooth else ones

    def basis(x: Tensor) -> Tensor:
        return rotate(x / factors)

    hessian, drift = Hessian(gram, matrix.centered, basis), basis(drift.T.contiguous()).T
    return gptq_round(rotate(weight * factors), hessian, drift, ones, output_grams), factors


def _advance(
    model: Interpreter, node: fx.Node, original: list[Values], rounded: list[Values]
) -> None:
    for stream, instead in ((original, None), (rounded, _rounded_weights(node))):
        for values in stream:
            values[node] = model.call(node, values, instead=instead)
            model.forget(node, values)
    model.unload(node)


def _rounded_weights(node: fx.Node) -> dict[fx.Node, Tensor]:
    """With any factors taken out again, since the graph gets them only at the end."""
    results = {}
    for operand in node.all_input_nodes:
        matrix = weight_of(operand) if operand.op == "get_attr" else None
        if isinstance(matrix, Matrix) and matrix.format not in FLOAT_FORMATS:
            values = matrix.values()
            if matrix.calibrated:
                values /= matrix.calibrated.input_factors
            results[operand] = values.to(FAST)
    return results


def _token_weights(batch: Texts, first: float) -> Tensor:
    weights = torch.ones(batch.ids.shape[1])
    weights[0] = first
    return weights


def _gram_and_drift(
    node: fx.Node,
    weight: Tensor,
    original: list[Values],
    rounded: list[Values],
    token_weights: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    """x.T @ x for the layer's inputs, and the drift that `gptq_round` takes."""
    (outputs, inputs), source, residual = weight.shape, arguments_of(node)["x"], _residual(node)
    # The weights can meet the inputs' error token by token, or once at the end.
    by_token = residual is not None or 2 * outputs < inputs
    gram, drift = torch.zeros(inputs, inputs), torch.zeros(inputs, outputs if by_token else inputs)
    for before, after, weights in zip(original, rounded, token_weights, strict=True):
        roots = weights.sqrt().repeat(len(after[source]) // len(weights))[:, None].to(FAST)
        x, error = after[source].to(FAST) * roots, before[source] - after[source]
        add_gram(gram, x)
        if by_token:
            error = product(error, weight.T)
        if residual:
            error += before[residual] - after[residual]
        drift += product(x.T, error.to(FAST).mul_(roots))
    drift = drift if by_token else product(drift, weight.T).float()
    return gram, drift * _COMPENSATED


def _residual(node: fx.Node) -> fx.Node | None:
    """The earlier value to which the layer's output is added, whose error it can offset too."""
    user, *others = node.users
    if others or op_name(user) != "add":
        return None
    earlier = [x for x in user.all_input_nodes if x.op == "call_function" and x < node]
    return earlier[0] if earlier else None
