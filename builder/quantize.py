"""Weight formats. Every target gets its numbers from here, and differs only in their order."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

FLOAT_FORMATS = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
FORMAT_BITS = {"f32": 32, "bf16": 16, "f16": 16, "int8": 8}

# Inputs that share a scale. One scale for a whole row doubles a small model's loss.
GROUP = 64
_TOP_LEVEL = 127
_CHUNK_ELEMENTS = 1 << 20


class Encoded(NamedTuple):
    values: Tensor  # [outputs, inputs]: floats, or int8 levels
    scales: Tensor | None  # for levels, bfloat16 [outputs, groups]; the last group may be short

    def decode(self) -> Tensor:
        decoded = self.values.float()
        if self.scales is not None:
            for rows in row_chunks(*decoded.shape):
                scales = self.scales[rows].repeat_interleave(GROUP, dim=1)
                decoded[rows] *= scales[:, : decoded.shape[1]]
        return decoded


def encode(matrix: Tensor, weight_format: str) -> Encoded:
    if weight_format in FLOAT_FORMATS:
        return Encoded(matrix.to(FLOAT_FORMATS[weight_format]), None)
    outputs, inputs = matrix.shape
    levels = torch.empty(outputs, inputs, dtype=torch.int8)
    scales = torch.empty(outputs, -(-inputs // GROUP), dtype=torch.bfloat16)
    for rows in row_chunks(outputs, inputs):
        groups = functional.pad(matrix[rows].float(), (0, -inputs % GROUP)).unflatten(
            1, (-1, GROUP)
        )
        scales[rows] = _round_up_to_bfloat16(groups.abs().amax(dim=-1) / _TOP_LEVEL)
        divisors = scales[rows].float().clamp_min(torch.finfo(torch.float32).tiny)
        levels[rows] = (groups / divisors[..., None]).round_().flatten(1)[:, :inputs]
    return Encoded(levels, scales)


def row_chunks(rows: int, width: int, multiple: int = 1) -> Iterator[slice]:
    """Runs of rows whose temporaries stay small."""
    step = max(1, _CHUNK_ELEMENTS // (width * multiple)) * multiple
    return (slice(start, start + step) for start in range(0, rows, step))


def _round_up_to_bfloat16(x: Tensor) -> Tensor:
    """Up, so that a group's largest weight still fits."""
    rounded = x.bfloat16()
    return (rounded.view(torch.int16) + (rounded < x)).view(torch.bfloat16)
