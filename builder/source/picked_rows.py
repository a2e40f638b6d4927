"""Some rows of a parameter, which is what a linear layer becomes when its outputs are shuffled."""

from dataclasses import dataclass

from aotpack.builder.weights import Weight


@dataclass(frozen=True, eq=False)
class PickedRows(Weight):
    """Rounding treats each row by itself, so these may be rounded as their `parameter` is."""

    rows: tuple[int, ...] = ()


def pick_rows(weight: Weight, rows: list[int]) -> Weight:
    of_parameter = [weight.rows[row] for row in rows] if isinstance(weight, PickedRows) else rows
    return PickedRows(
        f"{weight.name}[{len(rows)} from {rows[0]}]",
        (len(rows), *weight.shape[1:]),
        lambda: weight.read()[rows],
        weight.parameter,
        rows=tuple(of_parameter),
    )


def picked_rows(weight: Weight) -> tuple[int, ...] | None:
    return weight.rows if isinstance(weight, PickedRows) else None
