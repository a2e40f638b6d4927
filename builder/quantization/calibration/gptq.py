"""Rounds one matrix to int4, so that its outputs move least on the inputs that it really gets.

This is GPTQ (Frantar et al., 2022), in a form that needs one Cholesky factor and no inverse. With
H = L @ L.T and E the weights' error, the outputs' squared error is |L.T @ E|². Row k of that holds
only the errors of inputs k and later, so inputs are rounded from the last to the first, each so as
to cancel what the later ones left.
"""

import torch
from torch import Tensor

from aotpack.builder.errors import BuildError
from aotpack.builder.quantization.calibration.linalg import FAST, product, solve_lower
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
_RETRIES = 8
_WIDEST_FACTOR = 8
_ROWS_AT_ONCE = 4096  # so that a group stays in the cache


class Hessian:
    """The Cholesky factor of a layer's damped Hessian, in the reverse of the order of rounding."""

    def __init__(self, gram: Tensor, centered: bool = False) -> None:
        """`gram` is x.T @ x. Only its lower triangle is read, and it is overwritten."""
        self.centered = centered  # the form of int4 that the groups are for
        power = gram.diagonal().clone()
        damped = power * (1 + _DAMPING) + _FLOOR * power.median() + 1e-8 * power.max() + 1e-30
        # Activation order: the largest inputs are rounded first, while most others can compensate.
        runs = torch.arange(len(gram)).split(group_size(centered))
        groups = sorted(runs, key=lambda group: float(power[group].mean()))
        self.groups = [group[power[group].argsort(stable=True)] for group in groups]
        self.order = torch.cat(self.groups)
        # A transpose is fast only as a copy.
        gram.tril_(-1).add_(gram.T.contiguous()).diagonal().copy_(damped)
        ordered = gram[self.order].gather(1, self.order.expand(gram.shape))
        self.factor = _cholesky(ordered)

    def smoothing_factors(self, weight: Tensor) -> Tensor:
        """What to multiply each column by, so that those that matter get more of a group's range,
        and those with large weights take less of it."""
        importance = torch.empty(len(self.order))
        importance[self.order] = self.factor.diagonal()
        squares = weight.float().square()
        size = torch.mv(squares.T, 1 / squares.mean(dim=1).clamp_min(1e-30))
        logs = (importance.log() - size.clamp_min(1e-3 * size.mean() + 1e-30).log()) / 4
        return (logs - logs.median()).exp().clamp(1 / _WIDEST_FACTOR, _WIDEST_FACTOR)


def _cholesky(gram: Tensor) -> Tensor:
    """With an outlier token, the rounding error in the Hessian can outweigh the usual damping.
    Each retry doubles the diagonal."""
    for _ in range(_RETRIES + 1):
        factor, failure = torch.linalg.cholesky_ex(gram)
        if not failure:
            return factor  # type: ignore[no-any-return]
        gram.diagonal().mul_(2)
    raise BuildError("cannot calibrate: a layer's inputs are not finite. Try --weights int8.")


def gptq_round(weight: Tensor, hessian: Hessian, drift: Tensor, input_factors: Tensor) -> Encoded:
    """`weight` times `input_factors`, in int4.

    `drift` is x.T @ (the outputs that are wanted - those that `weight` gives), [inputs, outputs].
    """
    order, factors = hessian.order, input_factors[hessian.order, None]
    factor = hessian.factor / factors
    pivots = factor.diagonal().clone()
    corrections = solve_lower(hessian.factor, drift[order]).div_(pivots[:, None])
    feedback = factor.div_(pivots).T.to(FAST, memory_format=torch.contiguous_format)
    parts = []
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        columns = weight[rows].T.contiguous()[order] * factors
        parts.append(_round_rows(columns, corrections[:, rows], feedback, pivots**2, hessian))
    return stacked(parts)


def _round_rows(
    columns: Tensor, corrections: Tensor, feedback: Tensor, importance: Tensor, hessian: Hessian
) -> Encoded:
    """`columns` is [inputs, outputs]. A group's scale is chosen just before it is rounded."""
    (inputs, outputs), groups, centered = columns.shape, hessian.groups, hessian.centered
    errors = torch.empty_like(columns, dtype=FAST)
    levels = torch.empty_like(columns, dtype=torch.int8)
    scales, zero_points = torch.empty(2, len(groups), outputs)
    end = inputs
    for group in reversed(groups):
        own, index = slice(end - len(group), end), int(group[0]) // group_size(centered)
        wanted = columns[own] + corrections[own]
        if end < inputs:
            wanted += product(feedback[own, end:], errors[end:])
        scale, zero_point = int4_grids(wanted, importance[own], centered)
        scales[index], zero_points[index] = scale, zero_point
        steps = columns[own] / scale
        chosen = _round_group(wanted / scale, steps, feedback[own, own].float(), zero_point)
        errors[own] = (steps - chosen).mul_(scale)
        levels[group] = chosen.add_(zero_point).to(torch.int8)
        end = own.start
    return (CenteredInt4 if centered else Encoded)(
        levels.T.contiguous(),
        scales.T.contiguous().bfloat16(),
        zero_points.T.contiguous().to(torch.uint8),
    )


def _round_group(wanted: Tensor, original: Tensor, feedback: Tensor, zero_point: Tensor) -> Tensor:
    """All in steps of the grid. Each input's error is passed on to those before it."""
    lowest, highest = -zero_point, INT4_TOP - zero_point
    feedback = feedback.triu(1)
    # With the originals' share added at once, the loop has only the levels' to take off.
    chosen = torch.addmm(wanted, feedback, original)
    for index in reversed(range(len(chosen))):
        row, later = chosen[index], slice(index + 1, None)
        row.addmv_(chosen[later].T, feedback[index, later], alpha=-1)
        row.round_().clamp_(lowest, highest)
    return chosen
