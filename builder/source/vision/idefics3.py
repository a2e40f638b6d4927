"""SmolVLM, and the other models of type idefics3."""

from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from PIL.Image import Image
from torch import Tensor

from aotpack.builder.graph import Value
from aotpack.builder.source.vision.adapter import Adapter
from aotpack.runtime.inputs.images.family import PixelRange


class Idefics3(Adapter):
    family = "idefics3"
    processor_class = "Idefics3ImageProcessorPil"
    sample_pixels = PixelRange(1, 1)  # one tile
    equal_processors = ("SmolVLMImageProcessor",)

    @property
    def merge_size(self) -> int:
        return int(self.model.config.scale_factor)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "tile_size": self._tile,
            "longest_edge": self.processor.size["longest_edge"],
            "splits": self.processor.do_image_splitting,
            "position_ids": self._position_ids(),
        }

    def inputs(self) -> dict[str, Value]:
        return self.patch_inputs(position_ids=1)

    def call_tower(self, model: Any, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """The host has cut the patches, and put those that make one token side by side."""
        tower, connector = model.base_model.vision_model, model.base_model.connector

        def embed(pixel_values: Tensor, **_: Any) -> Any:
            positions = tower.embeddings.position_embedding(inputs["position_ids"][:, 0])
            return (tower.embeddings.patch_embedding(pixel_values[0]) + positions)[None]

        with (
            mock.patch.object(tower.embeddings, "forward", embed),
            mock.patch.object(
                connector, "pixel_shuffle", lambda x, n: x.view(-1, x.shape[-1] * n**2)
            ),
        ):
            hidden = tower(inputs["patches"][None], torch.ones(1, dtype=torch.bool))
            return [connector(hidden.last_hidden_state)]

    def processed(self, image: Image, pixels: PixelRange) -> dict[str, Tensor]:
        return dict(self.processor(image, size={"longest_edge": self._tile}, return_tensors="pt"))

    @property
    def _tile(self) -> int:
        return int(self.processor.max_image_size["longest_edge"])

    def _position_ids(self) -> list[int]:
        """Asked of the model, which finds them by rounding fractions."""
        embeddings, side = (
            self.model.base_model.vision_model.embeddings,
            self._tile // self.config.patch_size,
        )
        ids: list[int] = []
        with embeddings.position_embedding.register_forward_pre_hook(
            lambda _, arguments: ids.extend(arguments[0].flatten().tolist())
        ):
            embeddings(torch.zeros(1, 3, self._tile, self._tile), torch.ones(1, side, side).bool())
        return ids
