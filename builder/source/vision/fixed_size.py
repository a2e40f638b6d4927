"""The base of the families that resize each image to one square, for a tower like SigLIP's."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar
from unittest import mock

from PIL.Image import Image
from torch import Tensor

from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.graph import Value
from aotpack.builder.source.vision.adapter import Adapter
from aotpack.runtime.inputs.images.family import PixelRange


class FixedSize(Adapter):
    """Its `marks` may give an "opening" and a "closing" for an image's tokens, and the "token"."""

    family = "fixed_size"
    sample_pixels = PixelRange(None, None)
    refused_switches: ClassVar[tuple[str, ...]] = ("do_center_crop",)

    @abstractmethod
    def project(self, model: Any, patches: Tensor) -> Tensor:
        """A row for each token, from the tower's rows. Those of one token are consecutive."""

    def tower(self, model: Any) -> Any:
        return model.base_model.vision_tower

    @property
    def tokens(self) -> int:
        return (self._patches_across // self.merge_size) ** 2

    def check(self) -> None:
        size, side = self.processor.size, self.config.image_size
        if (size.get("height"), size.get("width")) != (side, side):
            raise BuildError(
                f"its image processor's size is not the {side}x{side} of its vision tower. Take "
                "the preprocessor_config.json of the original model."
            )
        if self._patches_across % self.merge_size:
            raise UnsupportedModelError("its projector does not take whole squares of patches")

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"size": self.config.image_size}

    def two_way_tokens(self) -> int:
        return self.tokens

    def inputs(self) -> dict[str, Value]:
        return self.patch_inputs(position_ids=1)

    def call_tower(self, model: Any, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        tower = self.tower(model)

        def embed(patches: Tensor, **_: Any) -> Any:
            positions = tower.embeddings.position_embedding(inputs["position_ids"][:, 0])
            return (tower.embeddings.patch_embedding(patches) + positions)[None]

        with mock.patch.object(tower.embeddings, "forward", embed):
            return [self.project(model, tower(inputs["patches"]).last_hidden_state[0])]

    def processed(self, image: Image, pixels: PixelRange) -> dict[str, Tensor]:
        return {"pixel_values": self.processor(image, return_tensors="pt")["pixel_values"]}

    @property
    def _patches_across(self) -> int:
        return int(self.config.image_size // self.config.patch_size)
