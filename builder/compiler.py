"""What the builder needs from a target's build half."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from aotpack.builder.graph import Graph
from aotpack.builder.package_writer import PackageWriter
from aotpack.builder.progress import Progress
from aotpack.runtime.package import Package

Lowering = Callable[..., Any]

# The narrowest type in a variant's arithmetic, which sets how far it may be from the reference.
Arithmetic = Literal["float32", "float16", "bfloat16", "int8"]


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One compiled form of the model, and how to check it on this host."""

    name: str
    arithmetic: Arithmetic
    device: str | None  # the `--device` that runs it here, if any does
    by_proxy: bool = False  # that device runs a stand-in for it
    largest_activation: float | None = None  # if the stand-in would not overflow where it does
    runs_on: str | None = None  # what `device` is, in words that follow "measured on"


def accelerator_variant(
    name: str, arithmetic: Arithmetic, device: str | None, hardware: str
) -> Variant:
    """Runs on `device`, which is `hardware`. With None, it runs by its check route."""
    where = hardware if device else "the host's CPU (check route)"
    return Variant(
        name=name, arithmetic=arithmetic, device=device or "cpu", by_proxy=not device, runs_on=where
    )


class Compiler(Protocol):
    """One whose activations are float16 also sets `float16_activations = True`. The builder then
    scales a vision tower's residual streams into range, and verifies it on a large picture.

    One that sets `centered_int4 = True` gets its linear layers' int4 as `formats.CenteredInt4`.
    `rotated_for` names the ops whose matrices are to be rotated. It is not for plugins.

    One may have a method `cache_bytes_per_token(graphs)`, which `aotpack check` then reports in
    place of its own estimate, and `plain_ops(graphs)`, which names the ops for which some layer
    gets no fused kernel.

    One may have a method `finish(package, writer)`, which adds the members that depend on the
    manifest. It is called after `compile`, for a whole model and not for single ops under test.

    One whose `takes_cache_groups(decoder)` says so may get attention layers with several block
    tables. Each table's layers fill a block alone, and `layer` counts within them. A window's old
    blocks are freed.
    """

    def __init__(
        self, weights: str, options: Mapping[str, Any], lowerings: Mapping[str, Lowering]
    ) -> None:
        """`lowerings` are the target's, with the plugins' overrides. They cover every op of the
        graphs to come. `options` has a value for each of the target's."""

    def check(self, graphs: Mapping[str, Graph]) -> None:
        """Refuses sizes and settings that the target cannot take, before weights are fetched."""

    def compile(
        self, graphs: Mapping[str, Graph], package: PackageWriter, progress: Progress
    ) -> dict[str, Any]:
        """Writes the target's members, and returns the settings that its run half needs."""

    def variants(self, package: Package) -> list[Variant]:
        """The first with a device is this host's default."""
