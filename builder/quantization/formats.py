"""Weight formats. Every target gets its numbers from here, and differs only in their order."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from aotpack.builder.quantization.rotation import rotate

FLOAT_FORMATS = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
FORMAT_BITS = {"f32": 32, "bf16": 16, "f16": 16, "int8": 8, "int4": 4}

# Inputs that share a scale. One for a whole row is enough only for rotated int8.
GROUP = 64
INT4_TOP, INT4_MIDDLE = 15, 8
# So that a kernel may keep a scale in 12 bits, and its zero point in the other 4.
INT4_SCALE_RANGE = (2.0**-27, 16.0)
_INT4_SPANS = torch.linspace(0.83, 1.01, 10)  # shares of a group's range that a grid may cover
# Shares of a group's largest weight that the longer side of a centered grid may reach.
_CENTERED_SPANS = torch.linspace(0.8, 1.16, 10)
_INT8_TOP = 127
# AVX2 sums the products of every other pair of 32 inputs in 16 bits. So that they fit, the levels
# of those 16 weights are held to this L2 norm.
_INT8_NORM = 208
_NORM_OF_ROUNDING = 2
_CHUNK_ELEMENTS = 1 << 20


class Encoded(NamedTuple):
    """A weight is (level - zero point) * scale. A row's last group may be short."""

    values: Tensor  # [outputs, inputs]: floats, or levels as int8
    scales: Tensor | None = None  # for levels: bfloat16 [outputs, groups]
    zero_points: Tensor | None = None  # for int4, whose levels are 0 to 15: uint8 [outputs, groups]

    @property
    def group(self) -> int:
        return group_size(centered=isinstance(self, CenteredInt4))

    def decode(self) -> Tensor:
        decoded = self.values.float()
        if self.scales is not None:
            inputs = decoded.shape[1]
            for rows in row_chunks(*decoded.shape):
                if self.zero_points is not None:
                    decoded[rows] -= per_input(self.zero_points[rows], inputs, self.group)
                decoded[rows] *= per_input(self.scales[rows], inputs, self.group)
        return decoded

    def rows(self, chosen: slice | Tensor) -> "Encoded":
        values, scales, zero_points = (x if x is None else x[chosen] for x in self)
        assert values is not None
        return type(self)(values, scales, zero_points)


class CenteredInt4(Encoded):
    """For kernels that take no zero points. Each is 8, or 7, which is 8 with the levels mirrored
    and the scale negated. Groups of half the size more than make up for that."""


class RowInt8(Encoded):
    """With one float32 scale a row, a product stays an integer to its end."""

    @property
    def group(self) -> int:
        return self.values.shape[1]


class Grid(NamedTuple):
    """The levels that a checkpoint came rounded to, as each weight's own scale and zero point."""

    scales: Tensor
    zero_points: Tensor

    def fits_int4(self, centered: bool) -> bool:
        """Whether the weights in each of our groups share one, and int4 can hold it."""
        group, inputs = group_size(centered), self.scales.shape[1]
        is_shared = all(per_input(x[:, ::group], inputs, group).equal(x) for x in self)
        is_in_range = bool(self.scales.abs().max() <= INT4_SCALE_RANGE[1])
        is_in_middle = bool((self.zero_points == INT4_MIDDLE).all())
        return is_shared and is_in_range and (is_in_middle or not centered)

    def as_int4(self, matrix: Tensor, centered: bool) -> Encoded:
        """Each weight keeps its level, and only the scales are rounded."""
        group = group_size(centered)
        scales, zero_points = (x[:, ::group] for x in self)
        # Ours are positive, so a group with a negative scale is mirrored.
        zero_points = torch.where(scales < 0, INT4_TOP - zero_points, zero_points)
        levels = (matrix / self.scales.abs()).nan_to_num_(0).round_()
        levels += per_input(zero_points, matrix.shape[1], group)
        return (CenteredInt4 if centered else Encoded)(
            levels.to(torch.int8), int4_scales(scales.float().abs()), zero_points.to(torch.uint8)
        )


def group_size(centered: bool) -> int:
    return GROUP // 2 if centered else GROUP


def stacked(parts: Sequence[Encoded]) -> Encoded:
    """The rows of `parts`, one after another."""
    if len(parts) == 1:
        return parts[0]
    return type(parts[0])(
        *(torch.cat(field) for field in zip(*parts, strict=True) if field[0] is not None)
    )


def encode(
    matrix: Tensor,
    weight_format: str,
    centered: bool = False,
    rotated: bool = False,
    divisors: Tensor | None = None,
) -> Encoded:
    """Rounds each weight to the nearest that the format has. `divisors` are for the columns."""
    if weight_format in FLOAT_FORMATS:
        return Encoded(matrix.to(FLOAT_FORMATS[weight_format]))
    to_int8 = _round_rows_to_int8 if rotated else _round_to_int8
    rounding = to_int8 if weight_format == "int8" else partial(_round_to_int4, centered=centered)
    chunks = (matrix[rows].float() for rows in row_chunks(*matrix.shape))
    if divisors is not None:
        chunks = (chunk / divisors for chunk in chunks)
    return stacked([rounding(rotate(chunk) if rotated else chunk) for chunk in chunks])


def _round_rows_to_int8(matrix: Tensor) -> Encoded:
    squares = in_groups(matrix.double().square(), 32).unflatten(2, (8, 4)).sum(dim=2)
    norms = (squares[..., ::2] + squares[..., 1::2]).amax(dim=(1, 2)).sqrt().float()
    scales = (matrix.abs().amax(dim=1) / _INT8_TOP).maximum(
        norms / (_INT8_NORM - _NORM_OF_ROUNDING)
    )[:, None]
    divisors = scales.clamp_min(torch.finfo(torch.float32).tiny)
    return RowInt8((matrix / divisors).round_().to(torch.int8), scales)


def _round_to_int8(matrix: Tensor) -> Encoded:
    groups = in_groups(matrix)
    scales = _round_up_to_bfloat16(groups.abs().amax(dim=-1) / _INT8_TOP)
    divisors = scales.float().clamp_min(torch.finfo(torch.float32).tiny)
    levels = (groups / divisors[..., None]).round_().flatten(1)[:, : matrix.shape[1]]
    return Encoded(levels.to(torch.int8), scales)


def _round_to_int4(matrix: Tensor, centered: bool) -> Encoded:
    groups = in_groups(matrix, group_size(centered))
    grids = _nearest_grids(groups.flatten(0, 1).T.contiguous(), centered)
    scales, zero_points = (x.view(*groups.shape[:2], 1) for x in grids)
    levels = (groups / scales).round_().add_(zero_points).clamp_(0, INT4_TOP)
    return (CenteredInt4 if centered else Encoded)(
        levels.flatten(1)[:, : matrix.shape[1]].to(torch.int8),
        scales[..., 0].bfloat16(),
        zero_points[..., 0].to(torch.uint8),
    )


def int4_grids(groups: Tensor, centered: bool) -> tuple[Tensor, Tensor]:
    """The scales and zero points worth trying for each column of `groups`, as floats [grids,
    columns]. A grid that clips the extremes is finer for the rest."""
    low, high = groups.amin(dim=0).clamp_max(0), groups.amax(dim=0).clamp_min(0)
    if centered:
        scales = int4_scales(high.maximum(-low) / INT4_MIDDLE * _CENTERED_SPANS[:, None]).float()
        return scales, (INT4_MIDDLE - (high > -low).float()).expand_as(scales)
    scales = int4_scales((high - low) / INT4_TOP * _INT4_SPANS[:, None]).float()
    return scales, (INT4_TOP / 2 - (high + low) / 2 / scales).round_().clamp_(0, INT4_TOP)


def _nearest_grids(groups: Tensor, centered: bool) -> tuple[Tensor, Tensor]:
    """For each column, the grid with the least squared error."""
    (scales, zero_points), ones = int4_grids(groups, centered), torch.ones(len(groups))
    errors, steps, rounded = torch.empty_like(scales), *torch.empty(2, *groups.shape)
    for scale, zero_point, error in zip(scales, zero_points, errors, strict=True):
        torch.mul(groups, 1 / scale, out=steps)
        torch.round(steps, out=rounded).clamp_(-zero_point, INT4_TOP - zero_point)
        torch.mv(rounded.sub_(steps).square_().T, ones, out=error)
    best = (errors * scales.square()).min(dim=0, keepdim=True).indices
    return scales.gather(0, best)[0], zero_points.gather(0, best)[0]


def int4_scales(wanted: Tensor) -> Tensor:
    """The nearest that the format has."""
    return wanted.clamp(*INT4_SCALE_RANGE).bfloat16()


def in_groups(matrix: Tensor, group: int = GROUP) -> Tensor:
    """[..., groups, group], with zeros to fill the last group."""
    return torch.unflatten(functional.pad(matrix, (0, -matrix.shape[-1] % group)), -1, (-1, group))


def per_input(per_group: Tensor, inputs: int, group: int) -> Tensor:
    return per_group.repeat_interleave(group, dim=1)[:, :inputs]


def row_chunks(rows: int, width: int, multiple: int = 1) -> Iterator[slice]:
    """Runs of rows whose temporaries stay small."""
    step = max(1, _CHUNK_ELEMENTS // (width * multiple)) * multiple
    return (slice(start, start + step) for start in range(0, rows, step))


def _round_up_to_bfloat16(x: Tensor) -> Tensor:
    """Up, so that a group's largest weight still fits."""
    rounded = x.bfloat16()
    return (rounded.view(torch.int16) + (rounded < x)).view(torch.bfloat16)
