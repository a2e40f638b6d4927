"""Mistral 3, whose tower is Pixtral's."""

from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from PIL.Image import Image
from torch import Tensor

from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.graph import Value
from aotpack.builder.source.vision.adapter import Adapter
from aotpack.runtime.inputs.images.families.pixtral import Pixtral
from aotpack.runtime.inputs.images.family import PixelRange

_MARKS = {"image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}


class Mistral3(Adapter):
    family = "pixtral"
    processor_class = "PixtralImageProcessorPil"
    tower_type = "pixtral"
    refused_switches = ("do_center_crop",)
    sample_pixels = PixelRange(1, 65536)

    @property
    def merge_size(self) -> int:
        return int(self.model.config.spatial_merge_size)

    def check(self) -> None:
        if (layer := self.model.config.vision_feature_layer) != -1:
            raise UnsupportedModelError(f"its vision_feature_layer is {layer}, and not -1")
        if not self.processor.size.get("longest_edge"):
            raise UnsupportedModelError("its image processor's size gives no longest_edge")

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"longest_edge": self.processor.size.get("longest_edge")}

    def prompt_sizes(self) -> dict[str, int]:
        return {"patch_size": self.config.patch_size, "spatial_merge_size": self.merge_size}

    def marks(self, tokenizer: Any) -> dict[str, str]:
        marks = {name: self.prompt_settings.get(name, usual) for name, usual in _MARKS.items()}
        for name, mark in marks.items():
            if not isinstance(mark, str) or len(tokenizer.tokenize(mark)) != 1:
                raise BuildError(f"the tokenizer has no token {mark!r}, which is the {name}")
        return marks

    def inputs(self) -> dict[str, Value]:
        return self.patch_inputs(positions=2)

    def call_tower(self, model: Any, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """The tower's own `forward` only cuts the patches and numbers them, around these calls."""
        tower, projector = model.base_model.vision_tower, model.base_model.multi_modal_projector
        embeddings = tower.ln_pre(tower.patch_conv(inputs["patches"]))[None]
        angles = tower.rotary_emb(embeddings, inputs["positions"])
        hidden = tower.transformer(embeddings, position_embeddings=angles).last_hidden_state[0]

        def merge(patches: Tensor, _: Any) -> Any:
            return projector.patch_merger.merging_layer(self.by_token(patches).mT.flatten(1))

        with mock.patch.object(projector.patch_merger, "forward", merge):
            return [projector(hidden, None)]

    def large_sample_pixels(self, max_pixels: int | None) -> PixelRange:
        return PixelRange(None, None)

    def processed(self, image: Image, pixels: PixelRange) -> dict[str, Tensor]:
        size = {"longest_edge": Pixtral(self.settings()).longest_edge(image.size, pixels)}
        cell = self.config.patch_size * self.merge_size
        made = self.processor(image, size=size, patch_size=cell, return_tensors="pt")
        return {name: torch.as_tensor(made[name]) for name in ("pixel_values", "image_sizes")}
