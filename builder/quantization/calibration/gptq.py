"""Rounds one matrix to int4, so that its outputs move least on the inputs that it really gets.

This is GPTQ (Frantar et al., 2022), in a form that needs one Cholesky factor and no inverse. With
H = L @ L.T and E the weights' error, the outputs' squared error is |L.T @ E|². Row k of that holds
only the errors of inputs k and later, so inputs are rounded from the last to the first, each so as
to cancel what the later ones left.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from aotpack.builder.quantization.calibration.linalg import (
    FAST,
    cholesky,
    mirrored,
    product,
    solve_lower,
)
from aotpack.builder.quantization.calibration.output_feedback import OutputFeedback
from aotpack.builder.quantization.formats import (
    INT4_TOP,
    CenteredInt4,
    Encoded,
    group_size,
    int4_grids,
    stacked,
)

# GPTQ's damping, as a share of each diagonal element. It is high because the sample is small.
_DAMPING = 0.3
_FLOOR = 1e-3  # of the median input's mean square, for inputs that were always zero
_ROWS_AT_ONCE = 1024  # so that a group, on all of its grids, stays in the cache


class Hessian:
    """The Cholesky factor of a layer's damped Hessian, in the reverse of the order of rounding."""

    def __init__(
        self, gram: Tensor, centered: bool = False, basis: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        """`gram` is x.T @ x. Only its lower triangle is read, and it is overwritten.

        With a `basis`, the matrix will meet `basis(x)`. Damping comes first, since it stands for
        what the sample missed of each input, which a rotation would blur.
        """
        self.centered = centered  # the form of int4 that the groups are for
        power = gram.diagonal().clone()
        damped = power * (1 + _DAMPING) + _FLOOR * power.median() + 1e-8 * power.max() + 1e-30
        gram = mirrored(gram, damped)
        if basis:
            gram = basis(basis(gram).T.contiguous())
            power = gram.diagonal()
        # Activation order: the largest inputs are rounded first, while most others can compensate.
        runs = torch.arange(len(gram)).split(group_size(centered))
        groups = sorted(runs, key=lambda group: float(power[group].mean()))
        self.groups = [group[power[group].argsort(stable=True)] for group in groups]
        self.order = torch.cat(self.groups)
        self.factor = cholesky(gram, self.order)

    def importance(self) -> Tensor:
        """What a unit of error in each input costs, once the others have compensated for it."""
        return self.factor.diagonal()[self.order.argsort()]


def gptq_round(
    weight: Tensor,
    hessian: Hessian,
    drift: Tensor,
    input_factors: Tensor,
    output_grams: Sequence[Tensor] = (),
) -> Encoded:
    """`weight` times `input_factors`, in int4.

    `drift` is x.T @ (the outputs that are wanted - those that `weight` gives), [inputs, outputs].
    """
    order, factors = hessian.order, input_factors[hessian.order, None]
    factor = hessian.factor / factors
    pivots = factor.diagonal().clone()
    # Each row's error as L.T sees it, over the pivots. Until a row is rounded, it is all drift.
    errors = solve_lower(hessian.factor, drift[order]).div_(pivots[:, None])
    feedback = factor.div_(pivots).T.to(FAST, memory_format=torch.contiguous_format)
    outputs = OutputFeedback(output_grams, weight) if output_grams else None
    passes = outputs.passes if outputs else [torch.arange(len(weight))]
    parts = []
    for index, rows in enumerate(passes):
        corrections = errors[:, rows]
        if outputs and index:
            corrections += outputs.corrections(index, errors)
        for some, own in zip(
            rows.split(_ROWS_AT_ONCE), corrections.split(_ROWS_AT_ONCE, dim=1), strict=True
        ):
            columns = weight[some].T.contiguous()[order] * factors
            part, added = _round_rows(columns, own, feedback, pivots**2, hessian)
            parts.append(part)
            if outputs:
                errors.index_add_(1, some, added)
    return stacked(parts).rows(torch.cat(passes).argsort())


def _round_rows(
    columns: Tensor, corrections: Tensor, feedback: Tensor, importance: Tensor, hessian: Hessian
) -> tuple[Encoded, Tensor]:
    """`columns` is [inputs, outputs]. Also gives `feedback` @ (their error)."""
    (inputs, outputs), groups, centered = columns.shape, hessian.groups, hessian.centered
    errors, felt = torch.empty_like(columns, dtype=FAST), torch.zeros_like(columns)
    levels = torch.empty_like(columns, dtype=torch.int8)
    scales, zero_points = torch.empty(2, len(groups), outputs)
    end = inputs
    for group in reversed(groups):
        own, index = slice(end - len(group), end), int(group[0]) // group_size(centered)
        if end < inputs:
            felt[own] = product(feedback[own, end:], errors[end:])
        wanted, within = columns[own] + corrections[own] + felt[own], feedback[own, own].float()
        chosen, scales[index], zero_points[index] = _round_group(
            wanted, columns[own], within, importance[own], centered
        )
        errors[own] = error = columns[own] - chosen * scales[index]
        felt[own].addmm_(within, error)
        levels[group] = chosen.add_(zero_points[index]).to(torch.int8)
        end = own.start
    encoded = (CenteredInt4 if centered else Encoded)(
        levels.T.contiguous(),
        scales.T.contiguous().bfloat16(),
        zero_points.T.contiguous().to(torch.uint8),
    )
    return encoded, felt


def _round_group(
    wanted: Tensor, original: Tensor, feedback: Tensor, importance: Tensor, centered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The signed levels, scales and zero points. Each input's error is passed on to those before
    it. That decides which grid is best, so the group is rounded on all of them side by side."""
    scales, zero_points = int4_grids(wanted, centered)
    lowest, highest = -zero_points.flatten(), INT4_TOP - zero_points.flatten()
    feedback = feedback.triu(1)
    # With the originals' share added at once, the loop has only the levels' to take off.
    steps = (torch.addmm(wanted, feedback, original)[:, None] / scales).flatten(1)
    chosen = torch.empty_like(steps)
    for index in reversed(range(len(steps))):
        row, later = steps[index], slice(index + 1, None)
        row.addmv_(chosen[later].T, feedback[index, later], alpha=-1)
        torch.round(row, out=chosen[index]).clamp_(lowest, highest)
    losses = (importance @ steps.sub_(chosen).square_()).view(scales.shape) * scales.square()
    best, rows = losses.min(dim=0).indices, torch.arange(scales.shape[1])
    return (
        chosen.view(-1, *scales.shape)[:, best, rows],
        scales[best, rows],
        zero_points[best, rows],
    )
