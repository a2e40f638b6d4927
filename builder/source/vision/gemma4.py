"""Gemma 4's images. Its audio tower is left out."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, ClassVar
from unittest import mock

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional

from aotpack.builder.graph import Value
from aotpack.builder.source.vision.adapter import Adapter, special_tokens
from aotpack.runtime.inputs.images.families.gemma4 import TOKEN_BUDGETS, token_budget
from aotpack.runtime.inputs.images.family import PixelRange


class Gemma4(Adapter):
    family = "gemma4"
    processor_class = "Gemma4ImageProcessorPil"
    sample_pixels = PixelRange(1, 1)  # the least budget
    shared_sizes: ClassVar[Mapping[str, str]] = {
        "patch_size": "patch_size",
        "pooling_kernel_size": "pooling_kernel_size",
    }
    token_types = "mm_token_type_ids"

    @property
    def merge_size(self) -> int:
        return int(self.config.pooling_kernel_size)

    def pixel_range(self) -> PixelRange:
        return PixelRange(None, self.processor.max_soft_tokens * self._cell**2)

    def marks(self, tokenizer: Any) -> dict[str, str]:
        start, end = special_tokens(tokenizer, "boi_token", "eoi_token")
        return {"opening": start, "closing": end}

    def inputs(self) -> dict[str, Value]:
        return self.patch_inputs(positions=2, columns=1, rows=1)

    def call_tower(self, model: Any, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """The tower's own `forward` pads an image, and then drops rows by a mask."""
        tower, positions = model.base_model.vision_tower, inputs["positions"][None]
        across, down = tower.patch_embedder.position_embedding_table.unbind()
        learned = functional.embedding(inputs["columns"][:, 0], across)
        learned = learned + functional.embedding(inputs["rows"][:, 0], down)
        with mock.patch.object(tower.patch_embedder, "_position_embeddings", lambda *_: learned):
            embeddings = tower.patch_embedder(inputs["patches"], positions, None)
        hidden = tower.encoder(embeddings[None], None, positions).last_hidden_state[0]
        pooled = self.by_token(hidden).mean(dim=1) * tower.pooler.root_hidden_size
        if self.config.standardize:
            pooled = (pooled - tower.std_bias) * tower.std_scale
        return [model.base_model.embed_vision(pooled)]

    def large_sample_pixels(self, max_pixels: int | None) -> PixelRange:
        return PixelRange(None, max(filter(None, (max_pixels, self.pixel_range().max_pixels))))

    def processed(self, image: Image, pixels: PixelRange) -> dict[str, Tensor]:
        budget = token_budget(pixels, self._cell)
        made = self.processor(image, max_soft_tokens=budget, return_tensors="pt")
        return {name: made[name] for name in ("pixel_values", "image_position_ids")}

    def two_way_layers(self) -> tuple[str, ...]:
        is_two_way = self.model.config.text_config.use_bidirectional_attention == "vision"
        return ("sliding_attention",) if is_two_way else ()

    def two_way_tokens(self) -> int:
        return max(TOKEN_BUDGETS)

    def embed(self, model: Any, token_ids: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The tokens of images, clips and sounds are read as padding."""
        config, decoder = model.config, model.get_decoder()
        named = config.image_token_id, config.video_token_id, config.audio_token_id
        media = [token for token in named if token is not None]
        pad = config.text_config.pad_token_id
        is_media = reduce(torch.logical_or, (token_ids == token for token in media))
        padding = decoder.embed_tokens.weight.index_select(0, torch.tensor([pad]))[0]
        embeddings, _ = super().embed(model, token_ids)
        scale = decoder.embed_tokens.embed_scale
        embeddings = torch.where(is_media[:, None], padding * scale, embeddings)
        if not decoder.hidden_size_per_layer_input:
            return embeddings, {}
        # An image's rows replace the embeddings above, and not these. So these must be rounded as
        # the rest of their table is, in which the padding's row takes the others' places.
        table = decoder.embed_tokens_per_layer
        rows = torch.arange(table.num_embeddings)
        rows = torch.where(torch.isin(rows, torch.tensor(media)), pad, rows)
        per_layer = functional.embedding(token_ids, table.weight.index_select(0, rows))
        shape = 1, -1, config.text_config.num_hidden_layers, decoder.hidden_size_per_layer_input
        return embeddings, {"per_layer_inputs": (per_layer * table.embed_scale).view(shape)}

    def logits(self, model: Any, hidden: Tensor) -> Any:
        logits, cap = (
            super().logits(model, hidden),
            model.config.text_config.final_logit_softcapping,
        )
        return logits if cap is None else torch.tanh(logits / cap) * cap

    @property
    def _cell(self) -> int:
        return int(self.config.patch_size * self.merge_size)
