"""Methods whose levels are not evenly spaced: FP8, MXFP4 and bitsandbytes' 4 bits."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from aotpack.builder.source.quantized.method import Layer, Method, Parts

_SCALES = ("_scale_inv", "_scale")  # despite its name, the first multiplies too
_SPARE = ("activation_scale", ".input_scale", ".k_scale", ".v_scale", ".kv_scale")


class Fp8(Method):
    """transformers takes a block's size from the shapes, which fails where the last is short."""

    name = "fp8"

    def layer_of(self, key: str) -> Layer | None:
        if not key.endswith(("_scale_inv", ".weight_scale")):
            return None
        weight = key.removesuffix("_inv").removesuffix("_scale")
        return Layer(weight, weight)

    def is_spare(self, key: str) -> bool:
        return key.endswith(_SPARE)

    def values(self, layer: Layer, parts: Parts) -> Tensor:
        weight, scales = parts[""], next(parts[name] for name in _SCALES if name in parts)
        if weight.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
            raise self.refuse("weights of the type", str(weight.dtype))
        if scales.dtype == torch.uint8:  # exponents alone
            scales = scales.view(torch.float8_e8m0fnu)
        scales = scales.float()
        if block := self.settings.get("weight_block_size"):
            sizes = zip(weight.shape[-2:], block, strict=True)
            rows, columns = (torch.arange(size) // step for size, step in sizes)
            if scales.shape[-2:] != (rows[-1] + 1, columns[-1] + 1):
                raise ValueError(f"its scales are not those of blocks of {block}")
            scales = scales[..., rows, :][..., columns]
        elif scales.numel() > 1 and scales.ndim != weight.ndim:
            raise ValueError(f"its scales have the shape {list(scales.shape)}")
        return weight.float().mul_(scales)


class Mxfp4(Method):
    name = "mxfp4"

    def layer_of(self, key: str) -> Layer | None:
        weight = key.removesuffix("_blocks")
        return Layer(weight, f"{weight}_") if key.endswith("_blocks") else None

    def values(self, layer: Layer, parts: Parts) -> Tensor:
        """bfloat16 holds each exactly."""
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        weight: Tensor = convert_moe_packed_tensors(parts["blocks"], parts["scales"])
        return weight


class Bitsandbytes(Method):
    """Without its library, which on some CPUs downloads native code when it is imported."""

    name = "bitsandbytes"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        if settings.get("load_in_8bit"):
            raise self.refuse("load_in_8bit", settings["load_in_8bit"])

    def layer_of(self, key: str) -> Layer | None:
        weight, found, _ = key.partition(".quant_state.bitsandbytes__")
        return Layer(weight, weight) if found else None

    def values(self, layer: Layer, parts: Parts) -> Tensor:
        saved = next(part for name, part in parts.items() if name.startswith(".quant_state."))
        state, scales = json.loads(bytes(saved.tolist())), parts[".absmax"]
        if "nested_blocksize" in state:  # the scales are quantized in their turn
            codes = parts[".nested_quant_map"].float()[scales.int()]
            scales = _in_blocks(codes, parts[".nested_absmax"], state["nested_blocksize"])
            scales += state["nested_offset"]
        pairs = parts[""].flatten().view(torch.uint8)
        codes = parts[".quant_map"].float()[torch.stack([pairs >> 4, pairs & 15], dim=1).int()]
        shape = torch.Size(state["shape"])
        weight = _in_blocks(codes.flatten()[: shape.numel()], scales, state["blocksize"])
        return weight.view(shape).to(getattr(torch, state["dtype"]))


def _in_blocks(codes: Tensor, scales: Tensor, block: int) -> Tensor:
    return codes.mul_(scales.float().repeat_interleave(block)[: len(codes)])
