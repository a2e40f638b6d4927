"""How far a variant is from the reference, and the tolerance for its arithmetic."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from aotpack.builder.compiler import Arithmetic
from aotpack.builder.errors import VerificationError
from aotpack.builder.passes.residual_streams import STREAM_SCALE
from aotpack.builder.verify.cases import Case
from aotpack.builder.verify.reference import Reference

# On `relative_error`. Each is a few times what that rounding causes in a typical model.
ERROR_LIMITS: dict[Arithmetic, float] = {
    "float32": 0.001,
    "float16": 0.02,
    "bfloat16": 0.1,
    "int8": 0.15,
}
# In a deep model with many experts, most tokens meet a near tie in some layer.
_LIMIT_WITH_EXPERTS = 0.1
_TIMES_ROUNDING_ALONE = 2
_HIGHEST_LIMIT = 0.6  # logits that have nothing to do with the reference's are 1.4 from them
_INT8_RUN = 32


def usual_limit(arithmetic: Arithmetic, with_experts: bool) -> float:
    may_reroute = with_experts and arithmetic != "float32"
    return max(ERROR_LIMITS[arithmetic], _LIMIT_WITH_EXPERTS if may_reroute else 0)


class Tolerance:
    def __init__(
        self,
        reference: Reference,
        cases: Sequence[Case],
        expected: Sequence[Tensor],
        with_experts: bool,
    ) -> None:
        self._reference = reference
        self._cases = cases
        self._expected = expected
        self._with_experts = with_experts
        self._rounding_errors: dict[Arithmetic, float] = {}

    def error(self, results: Sequence[Tensor]) -> float:
        """The largest among the cases."""
        if [x.shape[1] for x in results] != [x.shape[1] for x in self._expected]:
            raise VerificationError("the package and the checkpoint give rows of different widths")
        errors = [
            case.error(result, wanted, self._with_experts)
            for case, result, wanted in zip(self._cases, results, self._expected, strict=True)
        ]
        return float(np.max(errors))  # unlike max(), it keeps a NaN

    def limit(self, arithmetic: Arithmetic, error: float | None) -> float:
        """Some models magnify any rounding. Unless `error` is known to be well within the usual
        limit, transformers shows how much this one does, by running with that rounding."""
        usual = usual_limit(arithmetic, self._with_experts)
        if arithmetic == "float32" or (error is not None and error <= usual / 2):
            return usual
        if arithmetic not in self._rounding_errors:
            self._rounding_errors[arithmetic] = self.error(self._results_in(arithmetic))
        measured = _TIMES_ROUNDING_ALONE * self._rounding_errors[arithmetic]
        return min(measured, _HIGHEST_LIMIT) if measured > usual else usual

    def _results_in(self, arithmetic: Arithmetic) -> list[Tensor]:
        with ExitStack() as hooks:
            for module in self._reference.model.modules():
                if _multiplies_by_matrices(module):
                    hooks.enter_context(
                        module.register_forward_pre_hook(partial(_input, arithmetic))
                    )
                    hooks.enter_context(module.register_forward_hook(partial(_output, arithmetic)))
            return [case.expected(self._reference) for case in self._cases]


def _multiplies_by_matrices(module: nn.Module) -> bool:
    """transformers' Conv1D is a transposed linear layer, and experts hold a stack of matrices."""
    if isinstance(module, nn.Linear | Conv1D) or hasattr(module, "is_concatenated"):
        return True
    has_stack = any(x.ndim == 3 and min(x.shape) > 1 for x in module.parameters(recurse=False))
    return has_stack and not isinstance(module, nn.Conv1d)


def _input(arithmetic: Arithmetic, _: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    if not arguments:  # it was called with keywords
        return arguments
    x, *rest = arguments
    if arithmetic != "int8":
        return (x.to(getattr(torch, arithmetic)).float(), *rest)
    runs = functional.pad(x, (0, -x.shape[-1] % _INT8_RUN)).unflatten(-1, (-1, _INT8_RUN))
    steps = runs.abs().amax(dim=-1, keepdim=True).clamp_min(1e-30) / 127
    return (((runs / steps).round() * steps).flatten(-2)[..., : x.shape[-1]].contiguous(), *rest)


def _output(arithmetic: Arithmetic, _: nn.Module, arguments: Any, y: Any) -> Any:
    if arithmetic == "int8" or not isinstance(y, Tensor):  # a router may give several results
        return y
    dtype = getattr(torch, arithmetic)
    rounded = y.to(dtype).float()
    # A package may hold such a value in a scaled stream. If it does not, its own error shows that.
    return rounded.where(rounded.isfinite(), (y * STREAM_SCALE).to(dtype).float() / STREAM_SCALE)
