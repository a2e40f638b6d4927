"""Passes the rounding error of a matrix's rows on to the rows that are not yet rounded.

Some directions in a layer's output matter far more than others, above all within an attention's
head. With the Fisher information of the outputs as a second Hessian, as in YAQA (Tseng et al.,
2025), later rows steer the error away from them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from aotpack.builder.quantization.calibration.linalg import cholesky, mirrored, product

_PASSES = 8  # each is a loop over all the inputs, and more gain little
_LEAST_ROWS = 16  # in a pass
_DAMPING = 1.0  # as a share of each diagonal element
_FLOOR = 1e-4  # of their mean


class OutputFeedback:
    """Splits the rows into `passes`. Each takes a share of every run that has a Gram matrix."""

    def __init__(self, grams: Sequence[Tensor], weight: Tensor) -> None:
        """Only the lower triangles are read, and they are overwritten."""
        count = max(1, min(_PASSES, len(weight) // _LEAST_ROWS))
        powers = weight.float().square().mean(dim=1).split([len(gram) for gram in grams])
        self._runs: list[tuple[Tensor, Tensor, Sequence[Tensor]]] = []
        first = 0
        for gram, power in zip(grams, powers, strict=True):
            diagonal = gram.diagonal() * (1 + _DAMPING) + _FLOOR * gram.diagonal().mean() + 1e-30
            # The rows whose error costs most go first, while most others can compensate.
            order = (diagonal * power).argsort(stable=True)
            upper = cholesky(mirrored(gram, diagonal), order).flip(0, 1)
            rows = first + order.flip(0)
            self._runs.append((upper, rows, rows.tensor_split(count)))
            first += len(gram)
        self.passes = [torch.cat([run[2][index] for run in self._runs]) for index in range(count)]

    def corrections(self, index: int, errors: Tensor) -> Tensor:
        """What the rows of that pass should add, to offset the `errors` [inputs, outputs] of the
        earlier passes."""
        results = []
        for upper, rows, shares in self._runs:
            done = sum(map(len, shares[:index]))
            own = slice(done, done + len(shares[index]))
            feedback = torch.linalg.solve_triangular(
                upper[own, own], upper[:done, own], upper=True, left=False
            )
            results.append(product(errors[:, rows[:done]], feedback))
        return torch.cat(results, dim=1)
