"""The chips that a package is compiled for."""

from typing import NamedTuple

from aotpack.runtime.errors import OptionError


class Chip(NamedTuple):
    kind: str  # as PJRT names it
    memory: int  # the HBM that libtpu lets programs use


CHIPS = {"v5e": Chip("TPU v5 lite", 63 << 28), "v6e": Chip("TPU v6 lite", 125 << 28)}
SLICES = {"1x1": 1, "2x2": 4, "2x4": 8}  # those that one host has


class Topology(NamedTuple):
    generation: str
    shape: str

    @property
    def name(self) -> str:
        return f"{self.generation}:{self.shape}"

    @property
    def chip(self) -> Chip:
        return CHIPS[self.generation]

    @property
    def chips(self) -> int:
        return SLICES[self.shape]


def parse_topology(text: object, shards: int) -> Topology:
    generation, has_shape, shape = str(text).partition(":")
    if generation not in CHIPS or (has_shape and shape not in SLICES):
        raise OptionError(
            f"--topology must be {' or '.join(CHIPS)}, alone or with one host's slice "
            f"({', '.join(SLICES)}) as in v5e:2x2, not {text!r}"
        )
    shapes = [shape] if has_shape else list(SLICES)
    for shape in shapes:
        if SLICES[shape] >= shards:
            return Topology(generation, shape)
    raise OptionError(
        f"--tensor-parallel-size {shards} needs more chips than the {SLICES[shape]} of "
        f"--topology {generation}:{shape}"
    )
