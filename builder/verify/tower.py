"""Holds a float16 vision tower to transformers on a large picture.

A tower's largest activations grow with the picture. The decoder is left out, as it would take
far longer over that many tokens and sees nothing new in them.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.verify.picture import draw_large_picture
from aotpack.builder.verify.reference import Reference
from aotpack.runtime.inputs.images.families import FAMILIES
from aotpack.runtime.package import Package
from aotpack.runtime.replay import relative_error
from aotpack.runtime.targets import Array

# This looks for overflow, and the logits after the small picture for finer faults. A deep tower's
# rows drift further than the logits do.
TOWER_LIMIT = 0.1


@dataclass(frozen=True)
class TowerCase:
    """Its result has a row for each of the picture's tokens: the tower's outputs, side by side."""

    pixels: int
    inputs: Mapping[str, Array]
    reference_inputs: Mapping[str, Tensor]

    def expected(self, reference: Reference) -> Tensor:
        return reference.image_features(self.reference_inputs)

    def error(self, result: Tensor, expected: Tensor, with_experts: bool) -> float:
        return relative_error(result.numpy(), expected.numpy())


def tower_case(package: Package, checkpoint: Checkpoint) -> TowerCase:
    adapter, spec = checkpoint.vision, package.manifest["model"]["vision"]
    assert adapter
    picture, pixels = draw_large_picture(), adapter.large_sample_pixels(spec["max_pixels"])
    family = FAMILIES[spec["family"]](spec["settings"])
    layout = family.layout(picture.size, pixels)
    (piece,), _ = family.preprocess(picture, layout, spec["placeholder"])
    return TowerCase(layout.pixels, family.tower_inputs(piece), adapter.processed(picture, pixels))
