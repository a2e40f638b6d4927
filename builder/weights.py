"""A graph's constants. None is in memory until it is read, and none stays there."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from aotpack.builder.quantization.formats import Encoded, Grid, encode, row_chunks, stacked
from aotpack.builder.quantization.rotation import unrotate


@dataclass(frozen=True, eq=False)
class Weight:
    name: str
    shape: tuple[int, ...]
    read: Callable[[], Tensor]  # in the type that it is stored in
    parameter: str | None = None  # the model's parameter of which this is a reshape, or some rows
    rows: tuple[int, ...] | None = None  # which of them, if it is some
    # If it is the parameter's transpose, the shape whose last two axes were swapped.
    shape_before_swap: tuple[int, ...] | None = None
    parameter_grid: Callable[[], Grid | None] = lambda: None  # if the parameter came quantized

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> Self:
        return cls(name, tuple(tensor.shape), lambda: tensor)

    def values(self) -> Tensor:
        return self.read().float()

    def computable(self) -> Tensor:
        """Floats are widened, and other types stay."""
        tensor = self.read()
        return tensor.float() if tensor.is_floating_point() else tensor

    def reshaped(self, shape: tuple[int, ...]) -> "Weight":
        if shape == self.shape:
            return self
        return replace(self, shape=shape, read=lambda: self.read().reshape(shape))

    def swapped(self) -> "Weight":
        """With its last two axes swapped, as a layer that stores [inputs, outputs] needs."""
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        result = Weight(f"{self.name}.T", shape, lambda: self.read().mT.contiguous())
        if self.rows or self.shape_before_swap not in (None, shape):
            return result  # too far from its parameter to be written back, so it stays float32
        if self.shape_before_swap:  # the second swap undoes the first
            return replace(result, name=self.name.removesuffix(".T"), parameter=self.parameter)
        return replace(result, parameter=self.parameter, shape_before_swap=self.shape)

    def pick_rows(self, rows: list[int]) -> "Weight":
        """Rounding treats each row by itself, so these may be rounded as their `parameter` is."""
        return replace(
            self,
            name=f"{self.name}[{len(rows)} from {rows[0]}]",
            shape=(len(rows), *self.shape[1:]),
            read=lambda: self.read()[rows],
            rows=tuple(self.rows[row] if self.rows else row for row in rows),
        )

    def grid(self) -> Grid | None:
        """As a matrix."""
        whole = self.parameter_grid()
        return Grid(*map(self._taken_from, whole)) if whole else None

    def _taken_from(self, parameter: Tensor) -> Tensor:
        view = parameter.reshape(self.shape_before_swap).mT if self.shape_before_swap else parameter
        rows = view.reshape(-1, self.shape[-1])
        return rows[list(self.rows)] if self.rows else rows

    def written_into(self, parameter: Tensor, values: Tensor) -> Tensor:
        """A copy of its parameter, in which this matrix has these values."""
        view = parameter.view(self.shape_before_swap).mT if self.shape_before_swap else parameter
        if self.rows:
            rows = view.reshape(-1, values.shape[1])
            values = rows.index_copy(0, torch.tensor(self.rows), values)
        values = values.view(view.shape)
        return (
            (values.mT if self.shape_before_swap else values).reshape(parameter.shape).contiguous()
        )


@dataclass(frozen=True, eq=False)
class Calibrated:
    """A matrix as calibration rounded it, with its rows and columns multiplied by these factors.

    The neighbouring weights in the graph hold the factors' inverses.
    """

    encoded: Encoded
    output_factors: Tensor
    input_factors: Tensor


@dataclass(frozen=True)
class Matrix:
    """The weight of a linear layer or an embedding: the rows of its parts, one after another."""

    parts: tuple[Weight, ...]
    format: str = "f32"
    calibrated: Calibrated | None = None
    centered: bool = False  # it is int4, and encodes as `CenteredInt4`
    kept: bool = False  # it is int4, with the levels that its checkpoint has
    rotated: bool = False  # it encodes its rows as `rotate` leaves them, and int8 as `RowInt8`
    quieting: Weight | None = None  # factors for the inputs that its norm makes loud

    @classmethod
    def of(cls, weight: "Weight | Matrix") -> "Matrix":
        return weight if isinstance(weight, Matrix) else cls((weight,))

    @property
    def name(self) -> str:
        return "+".join(part.name for part in self.parts)

    @property
    def shape(self) -> tuple[int, int]:
        rows = sum(math.prod(part.shape[:-1]) for part in self.parts)
        return rows, self.parts[0].shape[-1]

    def encoded(self) -> Encoded:
        if self.calibrated:
            return self.calibrated.encoded
        return stacked(list(map(self._encoded_part, self.parts)))

    def _encoded_part(self, part: Weight) -> Encoded:
        values = part.read().reshape(-1, self.shape[1])
        if self.kept and (grid := part.grid()):
            return grid.as_int4(values, self.centered)
        factors = self.smoothing.values() if self.smoothing else None
        return encode(values, self.format, self.centered, self.rotated, factors)

    @property
    def smoothing(self) -> Weight | None:
        """For rotated int8: the factors that its inputs get, and that its columns were divided by.
        Calibration finds better ones for int4."""
        return self.quieting if self.rotated and self.format == "int8" else None

    def values(self) -> Tensor:
        return self._decoded(self.encoded())

    def _decoded(self, encoded: Encoded) -> Tensor:
        values = encoded.decode()
        for rows in row_chunks(*values.shape) if self.rotated else ():
            values[rows] = unrotate(values[rows])
        return values.mul_(self.smoothing.values()) if self.smoothing else values

    def whole(self) -> Weight:
        return Weight(self.name, self.shape, self.values)

    def rounded_part(self, index: int) -> Tensor:
        """What the source model must hold in that part's place, to compute as the graph does."""
        if not self.calibrated:
            return self._decoded(self._encoded_part(self.parts[index]))
        start = Matrix(self.parts[:index]).shape[0] if index else 0
        rows = slice(start, start + Matrix.of(self.parts[index]).shape[0])
        values = self._decoded(self.calibrated.encoded.rows(rows))
        return values.div_(self.calibrated.output_factors[rows, None]).div_(
            self.calibrated.input_factors
        )
