"""Copies a slot of recurrent state, on each device that holds the tables."""

from functools import partial

import jax
from jax import Array, lax


def copy_slot(tables: list[Array], source: int, target: int) -> list[Array]:
    """The tables are donated. Given one program that reads and writes them, XLA may copy them."""
    written: list[Array] = _write(tables, _read(tables, source), target)
    return written


@jax.jit
def _read(tables: list[Array], slot: int) -> list[Array]:
    return [lax.dynamic_slice_in_dim(table, slot, 1) for table in tables]


@partial(jax.jit, donate_argnums=0)
def _write(tables: list[Array], rows: list[Array], slot: int) -> list[Array]:
    return [
        lax.dynamic_update_slice_in_dim(table, row, slot, axis=0)
        for table, row in zip(tables, rows, strict=True)
    ]
