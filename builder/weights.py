"""A graph's constants. None is in memory until it is read, and none stays there."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from aotpack.builder.quantization.formats import Encoded, encode, stacked


@dataclass(frozen=True, eq=False)
class Weight:
    name: str
    shape: tuple[int, ...]
    read: Callable[[], Tensor]  # in the type that it is stored in
    parameter: str | None = None  # the model's parameter of which this is a reshape, or some rows
    rows: tuple[int, ...] | None = None  # which of them, if it is some

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> Self:
        return cls(name, tuple(tensor.shape), lambda: tensor)

    def values(self) -> Tensor:
        return self.read().float()

    def pick_rows(self, rows: list[int]) -> "Weight":
        """Rounding treats each row by itself, so these may be rounded as their `parameter` is."""
        name, shape = f"{self.name}[{len(rows)} from {rows[0]}]", (len(rows), *self.shape[1:])
        of_parameter = tuple(self.rows[row] if self.rows else row for row in rows)
        return Weight(name, shape, lambda: self.read()[rows], self.parameter, of_parameter)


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
        inputs = self.shape[1]
        return stacked(
            [
                encode(part.read().reshape(-1, inputs), self.format, self.centered)
                for part in self.parts
            ]
        )

    def values(self) -> Tensor:
        return self.encoded().decode()

    def rounded_part(self, index: int) -> Tensor:
        """What the source model must hold in that part's place, to compute as the graph does."""
        part = Matrix((self.parts[index],), self.format, centered=self.centered)
        if not self.calibrated:
            return part.values()
        start = Matrix(self.parts[:index]).shape[0] if index else 0
        rows = slice(start, start + part.shape[0])
        values = self.calibrated.encoded.rows(rows).decode()
        return values.div_(self.calibrated.output_factors[rows, None]).div_(
            self.calibrated.input_factors
        )
