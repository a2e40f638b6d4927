"""Whether a model fits a chip's memory, and how much is left for the cache."""

from typing import NamedTuple

from aotpack.builder.errors import BuildError
from aotpack.runtime.sizes import format_size
from aotpack.targets.tpu.build.topology import Topology

ADVICE = (
    "Use narrower --weights, a larger --tensor-parallel-size, a smaller --kv-cache-memory, "
    "smaller buckets, or --topology v6e."
)


class Footprint(NamedTuple):
    """Bytes on each chip."""

    weights: int
    cache: int = 0
    state: int = 0
    programs: int = 0  # their code, inputs, outputs and temporaries

    def spare(self, topology: Topology) -> int:
        return topology.chip.memory - sum(self)

    def require_fit(self, topology: Topology, shards: int) -> None:
        if self.spare(topology) >= 0:
            return
        parts = ", ".join(f"{k} {format_size(size)}" for k, size in self._asdict().items() if size)
        room = (self.cache + self.spare(topology)) * shards >> 20
        advice = f"It has room for --kv-cache-memory {room}M." if room > 0 else ADVICE
        raise BuildError(
            f"the model does not fit {topology.name} with --tensor-parallel-size {shards}: each "
            f"chip needs at least {format_size(sum(self))} ({parts}), and has "
            f"{format_size(topology.chip.memory)}. {advice}"
        )
