"""compressed-tensors, the form that llm-compressor writes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from aotpack.builder.errors import BuildError
from aotpack.builder.source.quantized.integers import in_order, unpack
from aotpack.builder.source.quantized.method import Layer, Levels, Method, Parts

_PACKED = "pack-quantized"
_FORMATS = (_PACKED, "int-quantized", "float-quantized", "naive-quantized")
_SPARE = tuple(
    f".{value}_{part}"
    for value in ("input", "output", "q", "k", "v")
    for part in ("scale", "zero_point")
)


class CompressedTensors(Method):
    name = "compressed-tensors"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

        super().__init__(settings)
        if transforms := settings.get("transform_config"):
            raise self.refuse("transform_config", transforms)
        if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise self.refuse("the sparsity format", sparse)
        self._schemes: list[Any] = []
        for name, group in (settings.get("config_groups") or {}).items():
            try:
                if isinstance(group, list):  # the targets of one of the library's presets
                    group = preset_name_to_scheme(name, group).model_dump()
                if not group.get("weights"):
                    continue
                if (form := group.get("format") or settings.get("format")) not in _FORMATS:
                    raise self.refuse("format", form)
                # The library has dropped activation order, which `levels` reads from the tensors.
                weights = group["weights"] | {"actorder": None}
                scheme = QuantizationScheme(targets=group["targets"], weights=weights, format=form)
            except (KeyError, ValueError, TypeError, AttributeError) as error:
                reason = " ".join(str(error).partition(" [type=")[0].split())
                raise BuildError(f"{name} in quantization_config is not valid: {reason}") from None
            self._schemes.append(scheme)

    def layer_of(self, key: str) -> Layer | None:
        weight = key.removesuffix("_scale")
        return Layer(weight, weight) if key.endswith(".weight_scale") else None

    def is_spare(self, key: str) -> bool:
        return key.endswith(_SPARE)

    def levels(self, layer: Layer, parts: Parts) -> Levels | None:
        scheme = self._scheme_of(layer)
        how, bits = scheme.weights, scheme.weights.num_bits
        if how.type != "int" or how.strategy not in ("group", "channel"):
            return None
        middle, scales = 2 ** (bits - 1), parts["_scale"]
        zero_points = torch.full(scales.shape, middle, dtype=torch.int16)
        if scheme.format == _PACKED:
            levels = unpack(parts["_packed"], bits, int(parts["_shape"][1]))
            if not how.symmetric:
                zero_points = unpack(parts["_zero_point"].T, bits, len(levels)).T
        else:
            levels = parts[""].short() + middle
            if not how.symmetric:
                zero_points += parts["_zero_point"]
        order = parts.get("_g_idx")
        if order is None or order.min() < 0:  # it is -1 where no order was chosen
            order = in_order(levels.shape[1], how.group_size)
        return Levels(levels, zero_points, scales, order.long(), bits)

    def values(self, layer: Layer, parts: Parts) -> Tensor:
        from compressed_tensors.compressors import BaseCompressor

        if "_g_idx" in parts and (levels := self.levels(layer, parts)):
            return levels.values().to(levels.scales.dtype)  # the type that the library gives
        scheme = self._scheme_of(layer)
        state = {f"weight{name}": part for name, part in parts.items()}
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        weight: Tensor = compressor.decompress(state, scheme)["weight"]
        return weight

    def _scheme_of(self, layer: Layer) -> Any:
        """As in the library, a layer's name goes before a pattern, and that before a class."""
        from compressed_tensors.utils.match import match_name

        module = layer.weight.removesuffix(".weight")
        kind = "Embedding" if "embed" in module.rpartition(".")[2] else "Linear"
        schemes = {target: scheme for scheme in self._schemes for target in scheme.targets}
        targets = sorted(schemes, key=lambda target: (target.startswith("re:"), target))
        target = next((target for target in targets if match_name(module, target)), kind)
        if target not in schemes:
            raise BuildError(f"{module} is quantized, and no group of quantization_config has it")
        return schemes[target]
