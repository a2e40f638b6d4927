"""Measures, by one backward pass, how much each linear layer's error matters to the answers.

On text drawn from the model itself, the squared gradient of the log-likelihood is the Fisher
information: to second order, the KL divergence that a small error causes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, fx
from torch.nn import functional

from aotpack.builder.graph import arguments_of, matrix_of, op_name, width_of
from aotpack.builder.progress import Progress
from aotpack.builder.quantization.calibration.interpreter import Interpreter, Values
from aotpack.builder.quantization.calibration.linalg import add_gram
from aotpack.builder.quantization.calibration.offload import Offloader
from aotpack.builder.quantization.calibration.texts import Texts
from aotpack.builder.quantization.formats import row_chunks

_TINY = 1e-30
_HEAVIEST_TOKEN = 1e4  # where the first token alone is pooled, the others have no gradient
_LONGEST_RUN = 1024  # outputs whose correlations are kept


@dataclass(frozen=True)
class Sensitivity:
    loss: float  # that int4 would cause for each weight, in no particular unit
    first_token: float  # the attention sink's squared gradient, over that of a usual token
    # g.T @ g for each run of outputs, where g holds each token's gradient at unit length.
    grams: list[Tensor] = field(default_factory=list)


@dataclass
class _Squares:
    """Sums of the squared gradient at a layer's output."""

    grams: list[Tensor]
    first: float = 0.0
    later: float = 0.0  # the mean over a text's other tokens
    by_output: Tensor | float = 0.0
    by_input: Tensor | float = 0.0  # each token's, times the input's square

    def add(self, x: Tensor, texts: int, gradient: Tensor) -> None:
        squares = gradient.float().square()
        by_token = squares.sum(dim=1)
        by_position = by_token.view(texts, -1).sum(dim=0)
        self.first += float(by_position[0])
        self.later += float(by_position[1:].mean())
        self.by_output += squares.sum(dim=0)
        self.by_input += by_token @ x.float().square()
        if self.grams:
            # At their own lengths, a few tokens would be the whole sample.
            directions = gradient / by_token.clamp_min(_TINY).sqrt()[:, None]
            runs = directions.split([len(gram) for gram in self.grams], dim=1)
            for gram, run in zip(self.grams, runs, strict=True):
                add_gram(gram, run)


def next_token_loss(logits: Tensor, texts: Texts) -> Tensor:
    """Of the tokens that the model drew, so none of an image or before one."""
    following = texts.ids
    if (image_rows := texts.added.get("image_rows")) is not None:
        following = following.masked_fill(image_rows[..., 0].flip(1).cumsum(1).flip(1) > 0, -1)
    following = functional.pad(following[:, 1:], (0, 1), value=-1).flatten()
    return functional.cross_entropy(logits.float(), following, ignore_index=-1, reduction="sum")


def pooled_loss(method: str, random: torch.Generator, hidden: Tensor, texts: Texts) -> Tensor:
    """A random projection of each text's vector, whose squared gradient is, on average, what an
    error adds to that vector's squared error. The mean stands for all methods that mix tokens."""
    rows = hidden.float().view(*texts.ids.shape, -1)
    pooled = {"cls": rows[:, 0], "last": rows[:, -1]}.get(method, rows.mean(dim=1))
    return (functional.normalize(pooled) * torch.randn(pooled.shape, generator=random)).sum()


def measure_sensitivity(
    model: Interpreter,
    linears: list[fx.Node],
    batches: Sequence[Texts],
    progress: Progress,
    loss: Callable[[Tensor, Texts], Tensor] = next_token_loss,
) -> dict[fx.Node, Sensitivity]:
    sums = {node: _Squares(_empty_grams(node, model.store)) for node in linears}

    def watch(texts: int, node: fx.Node, values: Values) -> None:
        if op_name(node) == "embedding":
            values[node].requires_grad_()
        elif node in sums:
            x = values[arguments_of(node)["x"]].detach()
            values[node].requires_grad_()  # its input may come from positions alone
            values[node].register_hook(partial(sums[node].add, x, texts))

    with torch.enable_grad():
        for batch in batches:
            outputs = model.run(model.inputs(batch), watch=partial(watch, len(batch)))
            torch.autograd.backward(loss(outputs, batch))
            progress.advance()
    return {
        node: _sensitivity(squares, model.weight(arguments_of(node)["weight"]))
        for node, squares in sums.items()
    }


def _empty_grams(linear: fx.Node, store: Offloader) -> list[Tensor]:
    """None before an activation function, which leaves the gradients all but uncorrelated."""
    is_activated = all(op_name(x) in ("activation", "gated_activation") for x in linear.users)
    if is_activated or matrix_of(linear).format != "int4":
        return []
    runs = torch.arange(width_of(linear)).tensor_split(-(-width_of(linear) // _LONGEST_RUN))
    return [store.zeros((len(run), len(run)), torch.float32) for run in runs]


def _sensitivity(squares: _Squares, weight: Tensor) -> Sensitivity:
    if not isinstance(squares.by_output, Tensor):  # only comparisons read the layer
        return Sensitivity(loss=0.0, first_token=1.0)
    by_output, by_input = (
        torch.as_tensor(x).double() + _TINY for x in (squares.by_output, squares.by_input)
    )
    chunks = row_chunks(*weight.shape)
    row_squares = torch.cat([weight[rows].float().square().mean(dim=1) for rows in chunks])
    # GPTQ compensates for outlier inputs, so they count for less than in a plain mean.
    input_power = by_input.sqrt().mean().square()
    loss = input_power * (by_output * row_squares).mean() / by_output.sum()
    first_token = min((squares.first + _TINY) / (squares.later + _TINY), _HEAVIEST_TOKEN)
    return Sensitivity(float(loss), first_token, squares.grams)
