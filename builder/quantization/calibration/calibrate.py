"""The steps of calibration, in order."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import prod

import torch
from torch import Tensor, fx

from aotpack.builder.capture.model_spec import model_spec
from aotpack.builder.capture.rotary import long_context_after
from aotpack.builder.graph import Graph, matrix_of, set_matrix, weight_of, width_of
from aotpack.builder.progress import Progress
from aotpack.builder.quantization.calibration import prose, sampling
from aotpack.builder.quantization.calibration.fisher import (
    Sensitivity,
    measure_sensitivity,
    next_token_loss,
    pooled_loss,
)
from aotpack.builder.quantization.calibration.interpreter import Interpreter
from aotpack.builder.quantization.calibration.linalg import FAST
from aotpack.builder.quantization.calibration.offload import Offloader
from aotpack.builder.quantization.calibration.pictures import Pictures
from aotpack.builder.quantization.calibration.sequential import quantize_in_order
from aotpack.builder.quantization.calibration.texts import Texts
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.text_settings import TextSettings, read_text_settings
from aotpack.builder.weights import Matrix
from aotpack.runtime.host import usable_memory
from aotpack.runtime.inputs.images.family import PixelRange

INT8_SHARE = 1 / 32  # of the weights that could be int4

_PASSAGE = 128  # tokens. Two make a text: many short ones are faster to write, and more varied.
_LEAST_ANSWER = 32  # tokens after a picture's prompt, for which passages may be longer
_BATCH = 8  # passages
_TOKENS_PER_INPUT = 5  # of the widest layer
_MOST_BATCHES = 12
_WITH_GRADIENTS = 16  # passages
_BYTES_PER_WEIGHT = FAST.itemsize + 1  # its original and its level
_SHARE_OF_MEMORY = 0.4


@torch.no_grad()
def calibrate(graphs: Mapping[str, Graph], checkpoint: Checkpoint, progress: Progress) -> None:
    """Rounds the int4 linear layers of the graph that takes the tokens, and widens the most
    sensitive to int8."""
    graph = next(iter(graphs.values()))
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

    wanted = _TOKENS_PER_INPUT * max(matrix_of(node).shape[1] for node in linears)
    count = min(_MOST_BATCHES, -(-wanted // (_BATCH * _PASSAGE)))
    text = read_text_settings(checkpoint)
    longest = model_spec(checkpoint, graphs, text, PixelRange(None, None))["max_model_len"]
    loss: Callable[[Tensor, Texts], Tensor]
    if pooling := checkpoint.pooling:
        batches = prose.batches(checkpoint, text, count, _BATCH * _PASSAGE, longest)
        probed = batches[: 2 * _WITH_GRADIENTS // _BATCH]  # twice the tokens, to have every length
        probes = [x for batch in probed for x in batch.split(-(-len(batch) * 2 // _BATCH))]
        loss = partial(pooled_loss, pooling.method, torch.Generator().manual_seed(0))
    else:
        passages = _written(model, graphs, checkpoint, text, count * _BATCH, longest, progress)
        batches = passages.joined_in_pairs().split(_BATCH // 2)
        probes, loss = passages[:_WITH_GRADIENTS].split(2), next_token_loss

    progress.stage("Finding the sensitive layers", total=len(probes))
    sensitivities = measure_sensitivity(model, linears, probes, progress, loss)
    narrow = sum(prod(matrix.shape) for matrix in uses if matrix.format == "int4")
    _widen(sensitivities, budget=narrow * INT8_SHARE)

    progress.stage("Calibrating int4 weights", total=len(linears))
    quantize_in_order(model, sensitivities, batches, progress)


def _written(
    model: Interpreter,
    graphs: Mapping[str, Graph],
    checkpoint: Checkpoint,
    text: TextSettings,
    count: int,
    longest: int,
    progress: Progress,
) -> Texts:
    """That many passages, of which two fit in the `longest` text."""
    pictures = Pictures(graphs, checkpoint, text, count) if checkpoint.vision else None
    length = max(_PASSAGE, pictures.longest_prompt + _LEAST_ANSWER if pictures else 0)
    length = min(length, longest // 2)
    starts = sampling.prompts(text, count, width_of(model.graph.outputs[0]), length)
    passages = sampling.unwritten(starts, length)
    if pictures:
        passages = pictures.placed_in(passages, model.store, progress)
    progress.stage("Writing text to calibrate on", total=length - 1)
    sampling.generate(model, passages, progress)
    return passages


def _widen(sensitivities: Mapping[fx.Node, Sensitivity], budget: float) -> None:
    for node in sorted(sensitivities, key=lambda node: -sensitivities[node].loss):
        matrix = matrix_of(node)
        if prod(matrix.shape) <= budget:
            budget -= prod(matrix.shape)
            set_matrix(node, replace(matrix, format="int8", centered=False))
