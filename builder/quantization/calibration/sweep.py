"""Rounds a decoder's linear layers in order, each knowing what the earlier ones got wrong.

The text goes through the original model and the rounded one side by side, an op at a time. A layer
is fitted to turn the rounded model's inputs into the original's outputs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, fx

from aotpack.builder.graph import arguments_of, op_name, weight_of
from aotpack.builder.progress import Progress
from aotpack.builder.quantization.calibration.balance import can_balance, divide_input
from aotpack.builder.quantization.calibration.interpreter import Interpreter, Values
from aotpack.builder.quantization.calibration.layers import matrix_of, set_matrix
from aotpack.builder.quantization.calibration.products import FAST, add_gram, product
from aotpack.builder.quantization.calibration.rounding import Statistics, round_matrix
from aotpack.builder.quantization.calibration.survey import Sensitivity
from aotpack.builder.quantization.formats import FLOAT_FORMATS
from aotpack.builder.weights import Calibrated, Matrix

# Of the earlier layers' error, what a layer is asked to mend. Asked for all, it fits the sample's
# accidents, and ends up no better than if asked for none.
_MENDED = 0.4


def sweep(
    model: Interpreter,
    linears: Mapping[fx.Node, Sensitivity],
    batches: Sequence[Tensor],
    progress: Progress,
) -> None:
    """Gives each of `linears` its calibrated matrix, in the format that it has."""
    original, rounded = ([model.inputs(ids) for ids in batches] for _ in range(2))
    balanced = [n for n in linears if matrix_of(n).format == "int4" and can_balance(n, linears)]
    for node in model.calls[: model.calls.index(max(linears)) + 1]:
        if node in linears:
            matrix, weight = matrix_of(node), model.weight(arguments_of(node)["weight"])
            factors = torch.ones(weight.shape[1])
            if matrix.format == "int4":
                emphasis = torch.ones(batches[0].shape[1])
                emphasis[0] = linears[node].first_token
                statistics, drift = _observe(node, weight, original, rounded, emphasis)
                if node in balanced:
                    factors = statistics.balancing_factors(weight)
                encoded = round_matrix(weight, statistics, drift, factors)
                del statistics, drift
            else:
                encoded = matrix.encoded()
            encoded = encoded._replace(values=model.store.keep(encoded.values))
            calibrated = Calibrated(encoded, torch.ones(len(weight)), factors)
            set_matrix(node, replace(matrix, calibrated=calibrated))
            progress.advance()
        _advance(model, node, original, rounded)
    for node in balanced:
        divide_input(model.graph, node)
    model.graph.prune()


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


def _observe(
    node: fx.Node, weight: Tensor, original: list[Values], rounded: list[Values], emphasis: Tensor
) -> tuple[Statistics, Tensor]:
    """The statistics of the layer's inputs, and the drift that `round_matrix` takes."""
    (outputs, inputs), source, residual = weight.shape, arguments_of(node)["x"], _residual(node)
    # The weights can meet the inputs' error token by token, or once at the end.
    by_token = residual is not None or 2 * outputs < inputs
    gram, drift = torch.zeros(inputs, inputs), torch.zeros(inputs, outputs if by_token else inputs)
    for before, after in zip(original, rounded, strict=True):
        roots = emphasis.sqrt().repeat(len(after[source]) // len(emphasis))[:, None].to(FAST)
        x, error = after[source].to(FAST) * roots, before[source] - after[source]
        add_gram(gram, x)
        if by_token:
            error = product(error, weight.T)
        if residual:
            error += before[residual] - after[residual]
        drift += product(x.T, error.to(FAST).mul_(roots))
    return Statistics(gram, matrix_of(node).centered), (
        drift if by_token else product(drift, weight.T).float()
    ) * _MENDED


def _residual(node: fx.Node) -> fx.Node | None:
    """The earlier value to which the layer's output is added, whose error it can mend too."""
    user, *others = node.users
    if others or op_name(user) != "add":
        return None
    earlier = [x for x in user.all_input_nodes if x.op == "call_function" and x < node]
    return earlier[0] if earlier else None
