"""Gemma 3."""

from typing import Any

from torch import Tensor

from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.source.vision.adapter import special_tokens
from aotpack.builder.source.vision.fixed_size import FixedSize


class Gemma3(FixedSize):
    processor_class = "Gemma3ImageProcessorPil"
    tower_type = "siglip_vision_model"
    refused_switches = ("do_pan_and_scan",)
    token_types = "token_type_ids"

    @property
    def merge_size(self) -> int:
        return int(self.model.base_model.multi_modal_projector.kernel_size)

    def check(self) -> None:
        if not self.merge_size or self.tokens != self.model.config.mm_tokens_per_image:
            raise UnsupportedModelError(
                "its mm_tokens_per_image is no square that tiles its patches"
            )
        super().check()

    def project(self, model: Any, patches: Tensor) -> Any:
        projector = model.base_model.multi_modal_projector
        pooled = projector.mm_soft_emb_norm(self.by_token(patches).mean(dim=1))
        return pooled @ projector.mm_input_projection_weight

    def marks(self, tokenizer: Any) -> dict[str, str]:
        start, token, end = special_tokens(tokenizer, "boi_token", "image_token", "eoi_token")
        frame = {"opening": f"\n\n{start}", "closing": f"{end}\n\n"}
        return {"placeholder": start, "token": token, **frame}

    def prompt_sizes(self) -> dict[str, int]:
        return {"image_seq_length": self.tokens}

    def two_way_layers(self) -> tuple[str, ...]:
        return "full_attention", "sliding_attention"
