"""The steps of calibration, in order."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from math import prod

import torch
from torch import fx

from aotpack.builder.capture.decoder import max_model_len
from aotpack.builder.capture.rotary import long_context_after
from aotpack.builder.graph import Graph, matrix_of, set_matrix, weight_of, width_of
from aotpack.builder.progress import Progress
from aotpack.builder.quantization.calibration import text
from aotpack.builder.quantization.calibration.fisher import Sensitivity, measure_sensitivity
from aotpack.builder.quantization.calibration.interpreter import Interpreter
from aotpack.builder.quantization.calibration.linalg import FAST
from aotpack.builder.quantization.calibration.offload import Offloader
from aotpack.builder.quantization.calibration.sequential import quantize_in_order
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.text_settings import read_text_settings
from aotpack.builder.weights import Matrix
from aotpack.runtime.host import usable_memory

INT8_SHARE = 1 / 32  # of the weights that could be int4

_PASSAGE = 128  # tokens. Two make a text: many short ones are faster to write, and more varied.
_BATCH = 8  # passages
_TOKENS_PER_INPUT = 5  # of the widest layer
_MOST_BATCHES = 12
_WITH_GRADIENTS = 16  # passages
_BYTES_PER_WEIGHT = FAST.itemsize + 1  # its original and its level
_SHARE_OF_MEMORY = 0.4


@torch.no_grad()
def calibrate(graph: Graph, checkpoint: Checkpoint, progress: Progress) -> None:
    """Rounds the int4 linear layers of a decoder, and widens the most sensitive to int8."""
    weights = (weight_of(node) for node in graph.weights() for _ in node.users)
    uses = Counter(weight for weight in weights if isinstance(weight, Matrix))
    # A matrix that serves in two places would have to fit both.
    linears = [node for node in graph.calls("linear") if matrix_of(node).format == "int4"]
    linears = [node for node in linears if uses[matrix_of(node)] == 1]
    if not linears:
        return
    size = sum(prod(matrix.shape) for matrix in uses) * _BYTES_PER_WEIGHT
    config = checkpoint.config.get_text_config()
    store = Offloader(spill=size > usable_memory() * _SHARE_OF_MEMORY)
    model = Interpreter(graph, store, long_context_after(config) is not None)

    length = min(_PASSAGE, max_model_len(config) // 2)
    wanted = _TOKENS_PER_INPUT * max(matrix_of(node).shape[1] for node in linears)
    count = _BATCH * min(_MOST_BATCHES, -(-wanted // (_BATCH * _PASSAGE)))
    progress.stage("Writing text to calibrate on", total=length - 1)
    starts = text.prompts(read_text_settings(checkpoint), count, width_of(graph.outputs[0]), length)
    passages = text.generate(model, starts, length, progress)

    pairs = passages[:_WITH_GRADIENTS].split(2)
    progress.stage("Finding the sensitive layers", total=len(pairs))
    sensitivities = measure_sensitivity(model, linears, pairs, progress)
    narrow = sum(prod(matrix.shape) for matrix in uses if matrix.format == "int4")
    _widen(sensitivities, budget=narrow * INT8_SHARE)

    progress.stage("Calibrating int4 weights", total=len(linears))
    quantize_in_order(
        model, sensitivities, passages.view(-1, 2 * length).split(_BATCH // 2), progress
    )


def _widen(sensitivities: Mapping[fx.Node, Sensitivity], budget: float) -> None:
    for node in sorted(sensitivities, key=lambda node: -sensitivities[node].loss):
        matrix = matrix_of(node)
        if prod(matrix.shape) <= budget:
            budget -= prod(matrix.shape)
            set_matrix(node, replace(matrix, format="int8", centered=False))
