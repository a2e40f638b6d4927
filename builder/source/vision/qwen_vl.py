"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar
from unittest import mock

from PIL.Image import Image
from torch import Tensor

from aotpack.builder import ops
from aotpack.builder.graph import Rows, Value
from aotpack.builder.source.vision.adapter import Adapter
from aotpack.runtime.inputs.images.family import PixelRange

_BOUNDS = ("shortest_edge", "longest_edge")  # areas, despite their names


class Qwen2VL(Adapter):
    family = "qwen_vl"
    processor_class = "Qwen2VLImageProcessorPil"
    sample_pixels = PixelRange(1024, 65536)
    shared_sizes: ClassVar[Mapping[str, str]] = {
        "patch_size": "patch_size",
        "temporal_patch_size": "temporal_patch_size",
        "merge_size": "spatial_merge_size",
    }
    token_types = "mm_token_type_ids"

    @property
    def merge_size(self) -> int:
        return int(self.config.spatial_merge_size)

    def pixel_range(self) -> PixelRange:
        bounds = [self.processor.size.get(name) for name in _BOUNDS]
        if not all(isinstance(bound, int | float) for bound in bounds):
            raise ValueError("its size must give shortest_edge and longest_edge as numbers")
        return PixelRange(*map(int, bounds))

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"frames": self.config.temporal_patch_size}

    def inputs(self) -> dict[str, Value]:
        return self.patch_inputs(self.config.temporal_patch_size, positions=2)

    def call_tower(self, model: Any, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        return [self._call(model.base_model.visual, inputs).pooler_output]

    def large_sample_pixels(self, max_pixels: int | None) -> PixelRange:
        # A run may raise the build's limit again.
        limits = (max_pixels, self.pixel_range().max_pixels, self.sample_pixels.max_pixels)
        return self.sample_pixels._replace(max_pixels=max(filter(None, limits)))

    def processed(self, image: Image, pixels: PixelRange) -> dict[str, Tensor]:
        size = dict(zip(_BOUNDS, pixels, strict=True))
        return dict(self.processor(image, size=size, return_tensors="pt"))

    def _call(self, tower: Any, inputs: Mapping[str, Tensor], **more: Any) -> Any:
        """Given all that it would derive from the grid, the tower needs no grid."""
        bounds = {"cu_seqlens": inputs["cu_seqlens"][:, 0], "max_seqlen": 0}
        return tower(inputs["patches"], None, position_ids=inputs["positions"], **bounds, **more)


class Qwen25VL(Qwen2VL):
    """Most layers attend within windows. The host puts the patches in window order."""

    def settings(self) -> dict[str, Any]:
        cell = self.config.patch_size * self.config.spatial_merge_size
        return super().settings() | {"window_tokens": self.config.window_size // cell}

    def inputs(self) -> dict[str, Value]:
        return super().inputs() | {
            "cu_window_seqlens": Value(Rows("window_bounds"), 1, "int32"),
            "token_order": Value(Rows("tokens"), 1, "int32"),
        }

    def call_tower(self, model: Any, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        tower = model.base_model.visual
        with mock.patch.object(tower, "permute_input_for_window_attn", lambda x, *_, **__: x):
            output = self._call(
                tower,
                inputs,
                window_index=inputs["token_order"][:, 0],
                cu_window_seqlens=inputs["cu_window_seqlens"][:, 0],
                max_window_seqlen=0,
            )
        return [ops.select_rows(tower.merger(output.last_hidden_state), inputs["token_order"])]


class Qwen3VL(Qwen2VL):
    """It interpolates learned positions, and may feed several of its layers to the decoder."""

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "position_grid": self.model.base_model.visual.num_grid_per_side
        }

    def inputs(self) -> dict[str, Value]:
        taps = {
            "tap_ids": Value(self.patch_rows, 4, "int32"),
            "tap_shares": Value(self.patch_rows, 4),
        }
        return super().inputs() | taps

    def call_tower(self, model: Any, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        tower = model.base_model.visual
        taps = {"interp_indices": inputs["tap_ids"], "interp_weights": inputs["tap_shares"]}
        table = tower.pos_embed.weight
        with mock.patch.object(tower.pos_embed, "forward", lambda ids: _Taps(ids, table)):
            output = self._call(tower, inputs, **taps)
        return [output.pooler_output, *output.get("deepstack_features", ())]


@dataclass(frozen=True)
class _Taps:
    """Makes one op of `(table(ids) * shares[:, :, None]).sum(1)`."""

    ids: Tensor
    table: Tensor
    shares: Tensor | None = None

    def __mul__(self, shares: Tensor) -> "_Taps":
        return _Taps(self.ids, self.table, shares[:, :, 0])

    def sum(self, axis: int) -> Any:
        return ops.embedding_bag(self.ids, self.shares, self.table)
